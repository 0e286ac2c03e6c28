"""Games that change who moves in another game, and how."""
