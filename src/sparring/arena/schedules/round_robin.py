from collections.abc import Iterator

import numpy as np

from sparring.arena.schedules.tally import Tally


class RoundRobin:
    """Every pair equally often. The pair that has met least goes next, so a newcomer first catches up.

    Paper: none.
    Follows: the textbook method.
    """

    least_batch = 32

    def __call__(self, tally: Tally, seed: int) -> Iterator[tuple[int, int]]:
        a, b = tally.pairs()
        while True:
            busy = tally.met.sum(1)  # in a round that is cut short, everybody should still have played
            best = np.lexsort((busy[a] + busy[b], tally.met[a, b]))[0]
            yield int(a[best]), int(b[best])
