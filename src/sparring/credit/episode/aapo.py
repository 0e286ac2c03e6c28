from collections.abc import Collection

import numpy as np
from pydantic import PositiveFloat
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.credit.estimator import ORDER, Formula
from sparring.credit.groups import Cohorts
from sparring.tables import Steps
from sparring.tables.table import Floats


@dataclass(frozen=True, kw_only=True, config=STRICT)
class AAPO(Formula):
    """GRPO plus a margin over the reference policy, which keeps a signal in constant groups.

        A = z + clip(R - ref_return, lower, upper)

    Paper: arXiv:2505.14264.
    Follows: the authors' code, which we read but did not run.
    """

    grouped = True
    claims = (ORDER,)
    lower: float = -0.2
    upper: float = 0.28
    eps: PositiveFloat = 1e-4

    def __post_init__(self) -> None:
        if self.lower > self.upper:
            raise ValueError("lower must not be above upper")

    @property
    def needs(self) -> Collection[str]:
        return ("ref_return",)

    def advantages(self, steps: Steps) -> Floats:
        cohorts = Cohorts(steps)
        margin = cohorts.returns[cohorts.trajectory] - steps["ref_return"]
        return np.where(cohorts.alone, 0.0, cohorts.z(self.eps))[cohorts.trajectory] + margin.clip(
            self.lower, self.upper
        )
