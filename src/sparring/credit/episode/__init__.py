"""Estimators that give a whole episode one score."""
