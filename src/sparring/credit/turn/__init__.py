"""Estimators that tell the turns of an episode apart."""
