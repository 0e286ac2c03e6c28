"""Where an update's batch comes from: rollouts, vectorised rollouts or a data set."""
