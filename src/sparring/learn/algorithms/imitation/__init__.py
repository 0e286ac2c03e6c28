"""Behaviour cloning (SFT) and inverse RL."""
