"""Margins as shares of a win. They are linear, so many small pots do not outrank more chips."""

import numpy as np

from sparring.rate.matches import distinct
from sparring.tables.table import Floats, Ints

UNBOUNDED = "as each pair's share of all that was won between the two"


def within(margins: Floats, widest: Floats) -> Floats:
    """Where the game's bounds say how wide a margin can be."""
    return 0.5 + np.clip(margins / np.where(widest > 0, widest, np.nan), -1, 1) / 2


def unbounded(margins: Floats, a: Ints, b: Ints, game: Ints | int = 0, count: Floats | float = 1) -> Floats:
    """With no bounds, on a scale that each pair has to itself: the mean size of its margins, and at least 1.

    A pair's scores then average to its share of all that was won between the two, which a heavier loss can only lower.
    Its widest margin would not do as the scale, as one heavy loss would shrink all other losses. A single score may
    lie outside [0, 1].
    """
    size = max(a.max(initial=0), b.max(initial=0)) + 1
    pair = distinct((game * size + np.minimum(a, b)) * size + np.maximum(a, b))[1]
    side, sizes = np.where(a < b, 1, -1), np.abs(margins)
    games, total, net = (np.bincount(pair, count * x)[pair] for x in (np.ones(len(pair)), sizes, side * margins))
    scale, lead = total / np.maximum(games, 1e-12), side * net / np.maximum(total, 1e-12)
    # The lead is a ratio of two sums. These values have it as their mean, and vary as it does (the delta method).
    linearised = lead + (margins - lead * sizes) / np.maximum(scale, 1)
    return 0.5 + np.where(scale > 1, linearised, margins) / 2
