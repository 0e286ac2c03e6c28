"""The learners, which turn a batch into better weights."""
