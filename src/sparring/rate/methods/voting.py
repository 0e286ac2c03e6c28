"""Voting rules: Borda, Copeland, ranked pairs and Kemeny."""

import numpy as np
from pydantic import PositiveInt
from pydantic.dataclasses import dataclass
from scipy.sparse.csgraph import connected_components

from sparring.core.errors import SparringError
from sparring.core.registry import STRICT
from sparring.rate.data import Evidence
from sparring.rate.methods.base import Ratings
from sparring.tables.table import Floats


class Borda:
    """One point for each agent that is placed lower in each vote.

    Paper: "Evaluating Agents using Social Choice Theory", arXiv:2312.03121.
    Follows: OpenSpiel's code. A tie gives each side half a point, which is our own rule in every voting method.
    """

    def __call__(self, evidence: Evidence) -> Ratings:
        wins = evidence.matches.wins
        uneven = np.ptp(wins.sum(0) + wins.sum(1)) > 1e-6
        note = "Some agents were compared more often than others, and Borda's count rewards that."
        return Ratings(wins.sum(1), "Borda points", notes=[note] if uneven else [])


class Copeland:
    """One point for each agent that is beaten head to head, and half for a tie or for one that was never met.

    Paper: "Evaluating Agents using Social Choice Theory", arXiv:2312.03121.
    Follows: OpenSpiel's code.
    """

    def __call__(self, evidence: Evidence) -> Ratings:
        margins = evidence.margins()
        return Ratings((np.sign(margins).sum(1) + len(margins) - 1) / 2, "agents beaten head to head")


class RankedPairs:
    """Lock in head-to-head wins from the widest margin down, and skip any that would close a cycle.

    Equal margins, and agents that nothing orders, go by name.

    Paper: "Evaluating Agents using Social Choice Theory", arXiv:2312.03121.
    Follows: OpenSpiel's code.
    """

    def __call__(self, evidence: Evidence) -> Ratings:
        margins = evidence.margins()
        winners, losers = np.nonzero(margins > 0)
        above = np.eye(len(margins), dtype=bool)  # by any chain of locked wins
        for pair in np.argsort(-margins[winners, losers], kind="stable"):
            winner, loser = winners[pair], losers[pair]
            if not (above[loser, winner] or above[winner, loser]):
                above[above[:, winner]] |= above[loser]
        np.fill_diagonal(above, False)
        order, left, over, under = [], np.ones(len(margins), bool), above.sum(0), above.sum(1)
        while left.any():
            sources = left & (over == 0) & (under > 0)
            first = int((sources if sources.any() else left).argmax())
            order.append(first)
            left[first] = False
            over -= above[first]
        return _from_order(order)


@dataclass(frozen=True, kw_only=True, config=STRICT)
class Kemeny:
    """The order that agrees with the most preferences between two agents. Of equal ones, the first by name.

    Agents that beat all the rest head to head are split off first, so only those that cycles or ties bind together
    count towards the limit.

    Paper: "Evaluating Agents using Social Choice Theory", arXiv:2312.03121.
    Follows: OpenSpiel's code in its answer, which we find by a dynamic programme over subsets.

    Attributes:
        max_ordered: Each one more doubles the time and the memory.
    """

    max_ordered: PositiveInt = 20

    def __call__(self, evidence: Evidence) -> Ratings:
        preferences, not_behind = evidence.preferences(), evidence.margins() >= 0
        count, part = connected_components(not_behind, connection="strong")
        blocks = sorted(
            (np.flatnonzero(part == x) for x in range(count)), key=lambda block: -not_behind[block[0]].sum()
        )
        largest = max(map(len, blocks))
        if largest > self.max_ordered:
            raise SparringError(
                f"kemeny would have to order {largest} agents at once, and its limit is {self.max_ordered}. "
                "Use soft-condorcet or ranked-pairs, or raise the limit with --set max_ordered=N."
            )
        order = [int(block[x]) for block in blocks for x in _best_order(preferences[np.ix_(block, block)])]
        return _from_order(order, agreement=float(np.triu(preferences[np.ix_(order, order)]).sum()))


def _from_order(order: list[int], **details: float) -> Ratings:
    """Ratings for a rule that gives only an order, best first."""
    return Ratings(np.argsort(order[::-1]).astype(float), "the number of agents placed below", details=details)


def _best_order(preferences: Floats) -> list[int]:
    """best(S) = the most, over a in S, of a's preferences over the rest of S, plus best(S without a)."""
    size, half = len(preferences), len(preferences) // 2
    subsets = np.arange(2**size)
    low, high = (
        part @ (subsets[: 2 ** part.shape[1]] >> np.arange(part.shape[1])[:, None] & 1)
        for part in (preferences[:, :half], preferences[:, half:])
    )
    best, members = np.zeros(2**size), np.bitwise_count(subsets)

    def with_first(agent: int, rest: np.ndarray | int) -> Floats:
        return low[agent, rest % 2**half] + high[agent, rest >> half] + best[rest]

    for count in range(1, size):
        layer = subsets[members == count]
        for agent in range(size):
            rest = layer[layer >> agent & 1 == 0]
            best[rest | 1 << agent] = np.maximum(best[rest | 1 << agent], with_first(agent, rest))
    order, left = [], 2**size - 1
    while left:
        first = next(x for x in range(size) if left >> x & 1 and with_first(x, left ^ 1 << x) >= best[left] - 1e-9)
        order.append(first)
        left ^= 1 << first
    return order
