"""Settings under which a run would spend its updates and change no weight."""

import logging

from sparring.core.errors import SparringError
from sparring.credit.token.progress_advantage import ProgressAdvantage
from sparring.learn.algorithms.base import Learner
from sparring.learn.schedule import Schedule


def check_learns(learner: Learner, updates: int, *, resumed: bool) -> None:
    """A stored run must be able to go on, and cannot change its settings, so it is only told."""
    if not (problem := _rate_runs_out(learner, updates) or _starts_at_rest(learner)):
        return
    if not resumed:
        raise SparringError(problem)
    logging.getLogger(__name__).warning(
        f"{problem} That takes a new run, with --set policy=RUN to go on from this one."
    )


def _rate_runs_out(learner: Learner, updates: int) -> str | None:
    rate = learner.learning_rate
    if not (isinstance(rate, Schedule) and rate.start and updates > 2 and rate(updates - 1, updates) == 0):
        return None
    return (
        f"The learning rate is 0 from update {rate.last_update(updates):,} of {updates:,} on, so those learn nothing. "
        f"Remove learner.learning_rate.{'over' if rate.over else 'fraction'}, or give it an `end` above 0."
    )


def _starts_at_rest(learner: Learner) -> str | None:
    from sparring.learn.algorithms.policy_gradient.learner import (
        PolicyGradient,  # it needs torch, which `train` must first ask for
    )

    if not (isinstance(learner, PolicyGradient) and isinstance(learner.estimator, ProgressAdvantage)):
        return None
    if learner.imitation_coef or not learner.entropy_coef.always_zero:
        return None
    return (
        "progress-advantage reads no reward, and is 0 until something else has moved the policy, so it would learn "
        "nothing. It is for judging a trained policy. Train with another learner.estimator."
    )
