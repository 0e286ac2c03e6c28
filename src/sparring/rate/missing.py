"""Missing results, filled in as they would hurt a claim most (Manski's bounds)."""

from dataclasses import replace

import numpy as np

from sparring.rate.evidence import Evidence
from sparring.rate.likelihood import Fit, logistic
from sparring.tables.table import Floats, Ints, sum_by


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
    if played := evidence.played:
        # A match between two third parties moves the lead too, through their other matches. The inverse Hessian
        # says which way.
        level = Fit(played, logistic, 0, np.zeros(played.agents + 1))
        weights = level.solve(level.hessian(level.terms(played.pairs)), np.append(weights, 0))[:-1]
    favour = np.round(weights / (np.abs(weights).max() or 1), 6)
    return replace(evidence.completed(favour), max_matches=evidence.max_matches)
