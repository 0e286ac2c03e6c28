"""Choosing and running matches."""
