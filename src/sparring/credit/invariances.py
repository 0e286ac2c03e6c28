"""Property tests of the invariances that an estimator claims, on a table that it can read."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sparring.core.errors import SparringError, unknown
from sparring.credit.chain import Chain
from sparring.credit.estimator import CONSTANT, ORDER, SHIFT, BrokenEstimator, Estimator, run
from sparring.credit.groups import Groups
from sparring.tables import Floats, Steps

_Advantages = Callable[[Steps], Floats]
_ROUNDING = 1e-5  # of the largest advantage, or of 1: some float32 operations' worth


class Violation(NamedTuple):
    """By how much the advantages differ from what a claim says. `size` is None if the estimator refused the test."""

    size: float | None
    holds: bool


def check_invariances(estimator: Estimator, steps: Steps) -> dict[str, Violation]:
    """Whether each claim holds. Groups of one are left out, since they have rules of their own."""
    groups = Groups(steps)
    steps = steps.with_columns({"turn": steps.turns()}).take(~groups.alone[groups.trajectory])
    claims = getattr(estimator, "invariances", ())
    for claim in claims:
        if claim not in _CHECKS:
            raise BrokenEstimator(str(unknown("invariance", claim, _CHECKS)))

    def advantages(table: Steps) -> Floats:
        return run(copy.deepcopy(estimator), table)["advantage"]  # a copy, as it may have state

    def violation(claim: str) -> Violation:
        try:
            got, claimed = _CHECKS[claim](advantages, steps)
        except SparringError:
            return Violation(None, holds=False)
        size = float(np.abs(got - claimed).max())
        return Violation(size, holds=size <= _ROUNDING * max(1.0, float(np.abs(claimed).max())))

    return {claim: violation(claim) for claim in claims if len(steps)}


def _row_order(advantages: _Advantages, steps: Steps) -> tuple[Floats, Floats]:
    """Shuffled rows give the same advantages, shuffled."""
    order = np.random.default_rng(0).permutation(len(steps))
    return advantages(steps.take(order)), advantages(steps)[order]


def _constant_groups(advantages: _Advantages, steps: Steps) -> tuple[Floats, Floats]:
    """If every episode ends with the same reward and has no other, every advantage is 0."""
    last = Chain.of(steps).last
    got = np.concatenate([advantages(steps.with_columns({"reward": last * x})) for x in (np.float32(0.7), 0.1)])
    return got, np.zeros(len(got))


def _shifted_rewards(advantages: _Advantages, steps: Steps) -> tuple[Floats, Floats]:
    """A constant that is added to every last reward changes nothing."""
    shifted = steps.with_columns({"reward": steps["reward"] + 3.0 * Chain.of(steps).last})
    return advantages(shifted), advantages(steps)


_CHECKS = {ORDER: _row_order, CONSTANT: _constant_groups, SHIFT: _shifted_rewards}
