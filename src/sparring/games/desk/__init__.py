"""A small customer-support desk."""
