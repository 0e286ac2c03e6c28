"""Scorers: verifiers and value models that rank candidate actions."""
