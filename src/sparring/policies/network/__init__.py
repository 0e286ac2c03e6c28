"""Small networks over a game's features."""
