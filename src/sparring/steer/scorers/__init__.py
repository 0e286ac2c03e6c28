"""A file for each scorer."""
