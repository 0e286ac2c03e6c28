"""One rating method in each file."""
