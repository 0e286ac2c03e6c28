"""Which two agents meet next."""
