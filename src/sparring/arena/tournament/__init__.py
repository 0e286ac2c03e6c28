"""Tournaments: who is entered, which games they play, and the loop that plays them."""
