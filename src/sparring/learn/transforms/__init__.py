"""Reward transforms, which rewrite the rewards of each batch before a learner gets it."""
