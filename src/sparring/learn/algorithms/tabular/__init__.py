"""Learners for a table of values, in games with listed actions. A state is the agent's observation."""
