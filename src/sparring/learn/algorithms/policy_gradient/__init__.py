"""The policy-gradient learner, for tables, networks and language models."""
