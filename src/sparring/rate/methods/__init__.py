"""The rating methods, a family in each file."""
