"""Which of a growing series to keep, so that a fixed number of them spans all of it."""

from collections.abc import Iterable
from math import inf


def thinned(updates: Iterable[int], most: int) -> set[int]:
    """At most so many, or with 0 all. The first to go are those that can be halved least often, and of them the oldest.

    An update's rank does not depend on the others, so thinning after each arrival ends as thinning once would.
    """
    ranked = sorted(updates, key=lambda update: (update & -update or inf, update), reverse=True)
    return set(ranked[: most or None])
