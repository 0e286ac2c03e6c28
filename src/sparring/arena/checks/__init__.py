"""The command `check`, which finds the contracts that a game breaks."""
