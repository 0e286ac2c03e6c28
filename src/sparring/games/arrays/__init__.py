"""Games whose rules are written for whole arrays of episodes."""
