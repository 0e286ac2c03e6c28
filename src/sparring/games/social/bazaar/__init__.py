"""The two markets of "Agent Bazaar", arXiv:2605.17698."""
