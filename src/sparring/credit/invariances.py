"""Checks the properties that an estimator claims, on a table that it can read."""

import copy
from collections.abc import Callable

import numpy as np

from sparring.credit.chain import Chain
from sparring.credit.cohorts import Cohorts
from sparring.credit.estimator import CONSTANT, ORDER, SHIFT, BrokenEstimator, Estimator, run
from sparring.errors import SparringError, unknown
from sparring.tables import Steps
from sparring.tables.table import Floats

_Advantages = Callable[[Steps], Floats]


def check_invariances(estimator: Estimator, steps: Steps) -> dict[str, bool]:
    """Whether each claim holds. Groups of one are left out, since they have rules of their own."""
    cohorts = Cohorts(steps)
    steps = steps.with_columns({"turn": steps.turns()}).take(~cohorts.alone[cohorts.trajectory])
    claims = getattr(estimator, "invariances", ())
    for claim in set(claims) - _CHECKS.keys():
        raise BrokenEstimator(str(unknown("invariance", claim, _CHECKS)))

    def advantages(table: Steps) -> Floats:
        return run(copy.deepcopy(estimator), table)["advantage"]  # a copy, as it may have state

    def holds(claim: str) -> bool:
        try:
            return _CHECKS[claim](advantages, steps)
        except SparringError:  # it cannot take the changed table at all
            return False

    return {claim: holds(claim) for claim in claims if len(steps)}


def _row_order(advantages: _Advantages, steps: Steps) -> bool:
    """Shuffled rows give the same advantages, shuffled."""
    order = np.random.default_rng(0).permutation(len(steps))
    return np.allclose(advantages(steps.take(order)), advantages(steps)[order], atol=1e-7)


def _constant_groups(advantages: _Advantages, steps: Steps) -> bool:
    """If every episode ends with the same reward and has no other, every advantage is exactly 0."""
    last = Chain.of(steps).last
    return not any(advantages(steps.with_columns({"reward": last * x})).any() for x in (np.float32(0.7), 0.1))


def _shifted_rewards(advantages: _Advantages, steps: Steps) -> bool:
    """A constant that is added to every last reward changes nothing."""
    shifted = steps.with_columns({"reward": steps["reward"] + 3.0 * Chain.of(steps).last})
    return np.allclose(advantages(shifted), advantages(steps), atol=1e-6)


_CHECKS = {ORDER: _row_order, CONSTANT: _constant_groups, SHIFT: _shifted_rewards}
