"""Advantage estimators: a step table in, new columns out. Calling this package calls its `credit`."""

from sparring.core.callable_package import call_through
from sparring.credit.command import Credited, credit
from sparring.credit.episode.grpo import GRPO
from sparring.credit.episode.role_baseline import RoleBaseline
from sparring.credit.estimator import Estimator
from sparring.credit.turn.mars import MARS
from sparring.credit.turn.state_baseline import StateBaseline

__all__ = ["GRPO", "MARS", "Credited", "Estimator", "RoleBaseline", "StateBaseline", "credit"]

call_through(__name__, credit)
