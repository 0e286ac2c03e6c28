"""Confidence intervals of ratings, and tests between neighbours.

Both hold however the missing results would have gone: those are filled in as they would hurt a claim most (Manski's
bounds).
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sparring.rate.data import Evidence
from sparring.rate.diagnostics import HeadToHead
from sparring.rate.fit import Fit, Uncertainty, logistic
from sparring.rate.methods.base import Method
from sparring.stats import ALPHA, holm
from sparring.tables.table import Floats, Ints, sum_by

_CASES = 32  # each worst case costs a fit, so in a larger field several agents share one


def against(evidence: Evidence, agents: Ints, others: Ints | None = None) -> Evidence:
    """The evidence at its worst for these agents' leads over `others`, or else over their component's mean."""
    return _favouring(evidence, -_lead(evidence, agents, others))


def in_favour_of(evidence: Evidence, agents: Ints, others: Ints | None = None) -> Evidence:
    """As `against`, at its best."""
    return _favouring(evidence, _lead(evidence, agents, others))


def _lead(evidence: Evidence, agents: Ints, others: Ints | None) -> Floats:
    """The weights with which the ratings sum to the lead."""
    size, part = len(evidence.names), evidence.components
    own = sum_by(agents, np.ones(len(agents)), size)
    if others is None:
        return own - (np.bincount(part, own) / np.bincount(part))[part]
    return own - sum_by(others, np.ones(len(others)), size)


def _favouring(evidence: Evidence, weights: Floats) -> Evidence:
    if not evidence.completed:
        return evidence
    played = evidence.played
    if played:
        # A match between two third parties moves the lead too, through their other matches. The inverse Hessian
        # says which way.
        level = Fit(played, logistic, 0, np.zeros(played.agents + 1))
        weights = level.solve(level.hessian(level.terms(played.pairs)), np.append(weights, 0))[:-1]
    favour = np.round(weights / (np.abs(weights).max() or 1), 6)
    return replace(evidence.completed(favour), max_matches=evidence.max_matches)


class Anchor(NamedTuple):
    agent: int
    rating: float


class Fitted:
    """A method's ratings on some evidence."""

    def __init__(self, evidence: Evidence, method: Method, anchor: Anchor | None) -> None:
        self.evidence, self._method, self._anchor = evidence, method, anchor
        self.ratings = method(evidence)
        self.values = self.ratings.values.copy()
        self._anchored = np.zeros(len(self.values), bool)
        if anchor:
            self._anchored = evidence.components == evidence.components[anchor.agent]
            self.values[self._anchored] += anchor.rating - self.values[anchor.agent]

    def intervals(self) -> tuple[Floats, Floats]:
        """Each agent's lower and upper end. NaN where it has none."""
        agents = np.arange(len(self.values))
        low, high = self._ends(agents)
        if self.evidence.completed and self._uncertainty:
            for anchored in (False, True):
                for some in _cases(agents[self._anchored == anchored]):
                    others = np.full(len(some), self._anchor.agent) if self._anchor and anchored else None
                    worst = self._on(against(self.evidence, some, others))
                    best = self._on(in_favour_of(self.evidence, some, others))
                    (lowest, _), (_, highest) = worst._ends(some), best._ends(some)
                    low[some] = np.minimum(low[some], np.fmin(lowest, worst.values[some]))
                    high[some] = np.maximum(high[some], np.fmax(highest, best.values[some]))
        return low, high

    def verdicts(self, upper: Ints, lower: Ints) -> list[bool]:
        """Whether each upper agent is clear of its lower one, with Holm's correction for the number of pairs."""
        alpha = 1 - self._uncertainty.level if self._uncertainty else ALPHA
        p_values = self._p_values(upper, lower)
        if self.evidence.completed:
            for some in _cases(np.flatnonzero(p_values <= alpha)):
                worst = self._on(against(self.evidence, upper[some], lower[some]))
                p_values[some] = np.maximum(p_values[some], worst._p_values(upper[some], lower[some]))
        return holm(p_values.tolist(), alpha)

    @cached_property
    def _uncertainty(self) -> Uncertainty | None:
        return self.ratings.uncertainty() if self.ratings.uncertainty else None

    def _on(self, evidence: Evidence) -> "Fitted":
        return Fitted(evidence, self._method, self._anchor)

    def _ends(self, agents: Ints) -> tuple[Floats, Floats]:
        if self.ratings.bounds:
            low, high = self.ratings.bounds
            return low[agents], high[agents]
        if not self._uncertainty:
            return np.full(len(agents), np.nan), np.full(len(agents), np.nan)
        half = self._uncertainty.half_widths(agents)
        if self._anchor:
            anchored = self._anchored[agents]
            anchors = np.full(anchored.sum(), self._anchor.agent)
            half[anchored] = self._uncertainty.half_widths(agents[anchored], anchors)
            half[agents == self._anchor.agent] = 0
        return self.values[agents] - half, self.values[agents] + half

    def _p_values(self, upper: Ints, lower: Ints) -> Floats:
        """From the method's own covariance, or else from each pair's own matches."""
        gaps = self.values[upper].round(7) - self.values[lower].round(7)
        if self._uncertainty:
            return self._uncertainty.p_values(gaps, upper, lower)
        if not (len(gaps) and self.evidence.pairable):
            return np.ones(len(gaps))
        return np.where(gaps > 0, HeadToHead(self.evidence.matches).p_values(upper, lower), 1)


def _cases(items: Ints) -> Iterator[Ints]:
    return (items[start::_CASES] for start in range(min(len(items), _CASES)))
