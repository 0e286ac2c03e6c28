"""Policies that improve a frozen one as it plays, and the scorers that guide them."""
