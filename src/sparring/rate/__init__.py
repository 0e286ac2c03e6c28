"""Results in, ratings out."""
