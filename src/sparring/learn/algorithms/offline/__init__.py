"""Offline RL: learners that improve on a fixed data set."""
