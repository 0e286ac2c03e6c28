"""What a schedule knows, and what it must offer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from sparring.rate.data import Evidence, distinct
from sparring.tables.table import Floats, Ints, sum_by


@dataclass(eq=False)
class Tally:
    """A match's games count as one result, their mean. The first four are [agents, agents].

    Attributes:
        met: Matches that were booked, failed ones too. It goes up while a batch is being chosen.
        results, points, squares: Those that have a result; the row's scores in them, summed; and their squares.
        returns, counts: For each agent, the sum and the number of its returns.
        span: The highest return less the lowest.
        able: Who can play.
    """

    met: Ints
    results: Floats
    points: Floats
    squares: Floats
    returns: Floats
    counts: Floats
    span: float
    able: NDArray[np.bool_]

    @classmethod
    def of(cls, evidence: Evidence | None, names: Sequence[str], met: Ints) -> Self:
        size, able = len(names), np.ones(len(names), bool)
        if evidence is None:
            none = np.zeros((size, size))
            return cls(met, none, none, none, none[0], none[0], 0.0, able)
        place, rows, scores = (
            np.array([names.index(name) for name in evidence.names]),
            evidence.matches,
            evidence.scores,
        )
        a, b, score = place[np.r_[rows.a, rows.b]], place[np.r_[rows.b, rows.a]], np.r_[rows.score, 1 - rows.score]
        unit = np.tile(np.arange(len(rows.a)) if rows.cluster is None else rows.cluster, 2)
        keys, cell = distinct((unit * size + a) * size + b)
        mean = np.bincount(cell, score) / np.bincount(cell)
        results, points, squares = (sum_by(keys % size**2, mean**n, size**2).reshape(size, size) for n in range(3))
        counts, returns = (sum_by(place[scores.agent], scores.score**n, size) for n in range(2))
        return cls(met, results, points, squares, returns, counts, float(np.ptp(scores.score)), able)

    def pairs(self) -> tuple[Ints, ...]:
        """Those that can meet."""
        return np.nonzero(np.triu(np.outer(self.able, self.able), 1))


class Schedule(Protocol):
    """It keeps no state, so a resumed arena chooses as an unbroken one would.

    It may also have:
        settled(evidence) -> bool: Whether no more games are needed.
        least_batch: How many matches it can choose at once without loss, if it makes no use of results.
    """

    def __call__(self, tally: Tally, seed: int) -> Iterator[tuple[int, int]]:
        """Pairs without an end. No result comes in while they are drawn."""


def batch_size(matches: int) -> int:
    """How many matches are chosen at once after this many. Models play faster in batches, and a tenth costs little."""
    return max(16, matches // 10)
