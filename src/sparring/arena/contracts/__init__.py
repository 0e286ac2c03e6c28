"""Finding the contracts that a game breaks."""
