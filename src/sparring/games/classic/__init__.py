"""Card games, board games and small games of one agent."""
