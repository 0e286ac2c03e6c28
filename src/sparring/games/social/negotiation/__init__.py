"""The scoreable negotiation of Abdelnabi et al. (arXiv:2309.17234)."""
