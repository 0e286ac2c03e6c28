"""Learners for networks that learn from their own rollouts."""
