"""Multi-hop questions about generated worlds."""
