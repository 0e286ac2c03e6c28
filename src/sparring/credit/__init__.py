"""Advantage estimators: a step table in, new columns out."""

from sparring.credit.estimator import Estimator
from sparring.credit.grpo import GRPO
from sparring.credit.mars import MARS
from sparring.credit.role_baseline import RoleBaseline
from sparring.credit.state_baseline import StateBaseline

__all__ = ["GRPO", "MARS", "Estimator", "RoleBaseline", "StateBaseline"]
