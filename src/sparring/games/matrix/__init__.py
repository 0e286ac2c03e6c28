"""Games whose payoffs are a matrix, played once or repeatedly."""
