"""Episode-level estimators, whose baseline is taken over whole rollouts."""
