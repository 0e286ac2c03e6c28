"""Games that change another game: who moves, with which moves, and for what reward."""
