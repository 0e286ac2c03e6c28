"""Soft Condorcet optimisation."""

from math import tanh

import numpy as np
from pydantic import PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from scipy.special import expit

from sparring.core.errors import SparringError
from sparring.core.registry import STRICT
from sparring.rate.data import Evidence
from sparring.rate.methods.base import Ratings
from sparring.rate.methods.elo import ORDER_MATTERS, one_by_one
from sparring.tables.table import Floats

_UNIT = "ratings that give an order, and no chance of winning"


@dataclass(frozen=True, kw_only=True, config=STRICT)
class SoftCondorcet:
    """A smooth Kemeny, by gradient descent. It suits many agents and sparse votes.

        loss = the mean over votes, of the sum over each a above b, of sigmoid((r_b - r_a) / temperature)

    Ratings start midway between the bounds. Far from convergence the order is Borda's, and with many agents a higher
    `learning_rate` is needed to get beyond that.

    Paper: arXiv:2411.00119.
    Follows: OpenSpiel's code, with the full batch.

    Attributes:
        online: Take one step after each match in turn, in place of `iterations` steps on all of them.
    """

    learning_rate: PositiveFloat = 0.01
    temperature: PositiveFloat = 1.0
    iterations: PositiveInt = 1000
    lower: float = 0.0
    upper: float = 1000.0
    online: bool = False

    def __post_init__(self) -> None:
        if self.lower >= self.upper:
            raise SparringError(f"soft-condorcet needs lower ({self.lower:g}) to be below upper ({self.upper:g}).")

    def __call__(self, evidence: Evidence) -> Ratings:
        start = (self.lower + self.upper) / 2
        if self.online:
            ratings = one_by_one(evidence.few_enough(evidence.matches), start, self._gain, self.lower, self.upper)
            return Ratings(ratings, _UNIT, notes=[ORDER_MATTERS])
        return Ratings(self.descend(evidence, np.full(len(evidence.names), start), self.iterations), _UNIT)

    def descend(self, evidence: Evidence, ratings: Floats, steps: int) -> Floats:
        pairs = evidence.matches.pairs
        a, b = pairs.a, pairs.b
        pull = (2 * pairs.points - pairs.games) * self.learning_rate / (self.temperature * evidence.votes())
        for _ in range(steps):
            chance = expit((ratings[a] - ratings[b]) / self.temperature)
            step = pull * chance * (1 - chance)
            moved = ratings + np.bincount(a, step, len(ratings)) - np.bincount(b, step, len(ratings))
            ratings = np.minimum(np.maximum(moved, self.lower), self.upper)
        return ratings

    def _gain(self, gap: float, score: float) -> float:
        slope = (1 - tanh(gap / self.temperature / 2) ** 2) / 4
        return self.learning_rate * (2 * score - 1) * slope / self.temperature
