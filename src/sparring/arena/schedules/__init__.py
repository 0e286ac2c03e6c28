"""Which two agents meet next. One schedule in each file."""
