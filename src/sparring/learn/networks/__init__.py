"""The learners for networks, a file for each, and what they share."""
