"""Learners that train a scorer, such as a value model or a process reward model."""
