"""Elo ratings: fitted in a batch, and updated online."""

from collections.abc import Callable
from math import tanh

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.rate.data import Evidence, Matches
from sparring.rate.methods.base import ELO, MIDDLE, Ratings
from sparring.rate.methods.bradley_terry import check_finite, strengths
from sparring.tables.table import Floats

ORDER_MATTERS = "These ratings depend on the order of the rows. For agents that do not change, use a batch method."


@dataclass(frozen=True, kw_only=True, config=STRICT)
class EloBatch:
    """Bradley-Terry after every agent gets `smoothing` of a win against every other, met or not. The lowest rates 0.

    This prior grows with the number of agents.

    Paper: active evaluation, arXiv:2601.07651.
    Follows: OpenSpiel's code, run to convergence.
    """

    smoothing: NonNegativeFloat = 0.01

    def __call__(self, evidence: Evidence) -> Ratings:
        matches = evidence.sampled_matches()
        if not self.smoothing:
            check_finite(evidence, matches, "smoothing")
        found = strengths(evidence.preferences() + self.smoothing)
        return Ratings(ELO * (found - found.min()), f"Elo scale, smoothing {self.smoothing:g}", elo=True)


@dataclass(frozen=True, kw_only=True, config=STRICT)
class EloOnline:
    """Elo's update, after each match in turn. It follows agents that change, and never settles for those that do not.

        r_a += k (s - E),  r_b -= k (s - E),  E = 1 / (1 + 10^((r_b - r_a) / 400))

    Paper: Elo 1978.
    Follows: evalica's code, but a row with a count is that many matches in a row.
    """

    k: PositiveFloat = 4.0
    initial: float = MIDDLE

    def __call__(self, evidence: Evidence) -> Ratings:
        def gain(gap: float, score: float) -> float:
            return self.k * (score - 0.5 - tanh(gap / ELO / 2) / 2)

        ratings = one_by_one(evidence.few_enough(evidence.sampled_matches()), self.initial, gain)
        return Ratings(ratings, f"Elo scale, k={self.k:g}", elo=True, notes=[ORDER_MATTERS])


def one_by_one(
    matches: Matches, start: float, gain: Callable[[float, float], float], low: float = -np.inf, high: float = np.inf
) -> Floats:
    """`gain` takes a's lead in rating and its score, and gives what a takes from b."""
    ratings = [start] * matches.agents
    columns = (column.tolist() for column in (matches.a, matches.b, matches.score, matches.count))
    for a, b, score, count in zip(*columns, strict=True):
        while count > 0:
            step, count = gain(ratings[a] - ratings[b], score) * min(count, 1), count - 1
            ratings[a], ratings[b] = min(max(ratings[a] + step, low), high), min(max(ratings[b] - step, low), high)
    return np.array(ratings)
