"""The learners that train the scorer of a steered policy, a file for each."""
