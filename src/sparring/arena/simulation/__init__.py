"""Active evaluation on made-up or tabled scores, where the true ranking is known (arXiv:2601.07651)."""
