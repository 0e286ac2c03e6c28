"""A maze of which each of two agents sees half, after "The Collaboration Gap" (arXiv:2511.02687)."""
