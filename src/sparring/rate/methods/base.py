"""The interface of a rating method: `Evidence` in, `Ratings` out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import log
from typing import Annotated, Any, Protocol

import numpy as np
from pydantic import Field
from scipy.special import stdtr, stdtrit

from sparring.rate.data import Evidence
from sparring.tables.table import Floats

ELO = 400 / log(10)  # rating points for each unit of log-odds
MIDDLE = 1000.0
Level = Annotated[float, Field(gt=0, lt=1)]


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """The covariance of ratings, which gives their confidence intervals and p-values.

    Attributes:
        covariance: Of each of some agents with the one in the same place among others.
        freedom: Student's degrees of freedom for each agent. Where they are 0, nothing can be said.
    """

    covariance: Callable[[Any, Any], Floats]
    freedom: Floats
    level: float

    def reach(self, agents: Any, others: Any = None) -> Floats:
        """Half the width of the confidence interval of these ratings, or of their gaps to others. NaN if none."""
        if others is None:
            return half_width(self.covariance(agents, agents), self.freedom[agents], self.level)
        return half_width(*self.of_gaps(agents, others), self.level)

    def p_values(self, gaps: Floats, agents: Any, others: Any) -> Floats:
        """Two-sided, that these gaps between agents and others are 0. 1 where a gap is below 0 or has no interval."""
        variance, freedom = self.of_gaps(agents, others)
        tail = stdtr(_usable(freedom), -gaps / np.sqrt(np.maximum(variance, 1e-24)))
        return np.fmin(2 * tail, 1)

    def of_gaps(self, agents: Any, others: Any) -> tuple[Floats, Floats]:
        """The variances of these gaps, and their degrees of freedom, in which each side counts by its variance."""
        own, other = self.covariance(agents, agents), self.covariance(others, others)
        with np.errstate(divide="ignore", invalid="ignore"):
            freedom = np.fmax((own + other) / (own / self.freedom[agents] + other / self.freedom[others]), 0)
        return own + other - 2 * self.covariance(agents, others), freedom


@dataclass(frozen=True, eq=False)
class Ratings:
    """One value for each agent. Higher is better.

    Attributes:
        unit: What the values are, in a few words.
        elo: Whether only their differences have a meaning, so that they can be anchored.
        spread: Works out their uncertainty, which can cost more than they did.
        bounds: Intervals that are not symmetric, in place of those of `spread`.
    """

    values: Floats
    unit: str
    elo: bool = False
    spread: Callable[[], Uncertainty] | None = None
    bounds: tuple[Floats, Floats] | None = None
    details: dict[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()


class Method(Protocol):
    def __call__(self, evidence: Evidence) -> Ratings: ...


def half_width(variance: Any, freedom: Any, level: float) -> Floats:
    return stdtrit(_usable(freedom), (1 + level) / 2) * np.sqrt(np.maximum(variance, 0))


def _usable(freedom: Any) -> Floats:
    return np.where(freedom > 1e-6, np.maximum(freedom, 1), np.nan)


def from_order(order: Sequence[int], **details: Any) -> Ratings:
    """Ratings for a rule that gives only an order, best first."""
    return Ratings(np.argsort(order[::-1]).astype(float), "the number of agents placed below", details=details)
