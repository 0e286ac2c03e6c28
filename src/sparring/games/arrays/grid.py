"""Walking on a square grid. A cell is (row, column), and row 0 is at the top."""

from collections.abc import Iterable

import numpy as np

from sparring.games.arrays.game import Array

MOVES = ("up", "right", "down", "left", "stay")
_STEPS = np.array([(-1, 0), (0, 1), (1, 0), (0, -1), (0, 0)])


def walked(cells: Array, moves: Array, size: int) -> Array:
    """A wall blocks a move."""
    return np.minimum(np.maximum(cells + _STEPS[moves], 0), size - 1)


def named(cells: Iterable[Iterable[int]]) -> str:
    return " and ".join("({}, {})".format(*cell) for cell in cells)
