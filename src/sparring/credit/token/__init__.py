"""Estimators that work on tokens, or on segments between branch points."""
