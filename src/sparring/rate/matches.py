"""Matches between two agents: the shape that every other can be turned into."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from sparring.tables.table import Floats, Ints, sum_by


class Pairs(NamedTuple):
    """The totals of each ordered pair that met. `points` are a's."""

    a: Ints
    b: Ints
    games: Floats
    points: Floats
    draws: Floats


@dataclass(frozen=True, eq=False)
class Matches:
    """Agents are numbered from 0 to `agents` - 1. Each array has one value for each row.

    Attributes:
        score: What `a` got: 1 for a win, 0 for a loss, or in between.
        count: How many equal matches the row stands for.
        cluster: Equal for matches that share their luck, as on one task. None: all are independent.
        margin: What `a` won, where the scores are on another scale for each pair.
    """

    agents: int
    a: Ints
    b: Ints
    score: Floats
    count: Floats
    cluster: Ints | None = None
    margin: Floats | None = None

    @classmethod
    def of_wins(cls, wins: Floats) -> Self:
        """From how often each agent beat each other."""
        a, b = np.nonzero(wins * ~np.eye(len(wins), dtype=bool))
        return cls(len(wins), a, b, np.ones(len(a)), wins[a, b])

    def take(self, rows: Any) -> Self:
        cluster, margin = (None if x is None else x[rows] for x in (self.cluster, self.margin))
        return type(self)(self.agents, self.a[rows], self.b[rows], self.score[rows], self.count[rows], cluster, margin)

    def independent(self) -> Self:
        return self if self.cluster is None else replace(self, cluster=None)

    @cached_property
    def pairs(self) -> Pairs:
        keys, pair = distinct(self.a * self.agents + self.b)
        totals = (sum_by(pair, self.count * x, len(keys)) for x in (1, self.score, self.score == 0.5))
        return Pairs(keys // self.agents, keys % self.agents, *totals)

    @cached_property
    def merged(self) -> Self:
        """With independent matches that are equal in one row, which spares most of the work on a large log."""
        if self.cluster is not None:
            return self
        scores = np.unique(self.score)
        keys, row = distinct((self.a * self.agents + self.b) * len(scores) + np.searchsorted(scores, self.score))
        pair, score = np.divmod(keys, len(scores))
        return type(self)(self.agents, pair // self.agents, pair % self.agents, scores[score], sum_by(row, self.count))

    @cached_property
    def wins(self) -> Any:
        """Sparse [agents, agents]: the points of each against each other."""
        a, b, games, points, _ = self.pairs
        wins = sparse.csr_array((np.r_[points, games - points], (np.r_[a, b], np.r_[b, a])), (self.agents,) * 2)
        wins.eliminate_zeros()
        return wins

    @cached_property
    def components(self) -> Ints:
        """Equal for agents that are linked by any chain of matches."""
        return connected_components(self.wins, directed=False)[1]

    def dominant(self) -> list[Ints]:
        """Each set of agents that met outsiders and never dropped a point to them. Their lead has no finite size."""
        _, part = connected_components(self.wins, connection="strong")
        winner, loser = (part[side] for side in self.wins.nonzero())
        across = winner != loser
        return [np.flatnonzero(part == top) for top in np.setdiff1d(winner[across], loser[across])]


def distinct(keys: Ints) -> tuple[Ints, Ints]:
    """The distinct keys in order, and each row's place among them. Keys that lie close together need no sort."""
    if not len(keys) or keys.max() > 4 * len(keys):
        return np.unique(keys, return_inverse=True)
    seen = np.bincount(keys) > 0
    return np.flatnonzero(seen), (np.cumsum(seen) - 1)[keys]


def pairs_within(group: Ints) -> tuple[Ints, Ints]:
    """Every two rows of the same group, the earlier one first."""
    order = np.argsort(group, kind="stable")
    later = np.cumsum(np.bincount(group))[group[order]] - np.arange(len(group)) - 1  # rows behind each in its group
    first = np.repeat(np.arange(len(group)), later)
    return order[first], order[first + 1 + np.arange(len(first)) - np.repeat(np.cumsum(later) - later, later)]
