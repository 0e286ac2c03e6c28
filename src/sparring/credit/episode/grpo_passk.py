import numpy as np
from pydantic import PositiveFloat
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.credit import maths
from sparring.credit.estimator import Scale
from sparring.credit.groups import Cohorts, EpisodeFormula
from sparring.tables.table import Floats


@dataclass(frozen=True, kw_only=True, config=STRICT)
class GRPOPassK(EpisodeFormula):
    """Only the best episode of a group is credited, with its lead over the second.

        A = (best R - second best R) / (std(R) + eps)

    A tie for the best gives nothing, and a group of one is an error.

    Paper: arXiv:2503.19595.
    Follows: verl's code.
    """

    scale: Scale = "group"
    eps: PositiveFloat = 1e-6

    def scores(self, cohorts: Cohorts) -> Floats:
        cohorts.require_company("grpo-passk")
        best = maths.rank(-cohorts.centred, cohorts.cohort) == 0
        lead = cohorts.centred - maths.highest(np.where(best, -np.inf, cohorts.centred), cohorts.cohort)
        return np.where(best, lead, 0.0) / (cohorts.std + self.eps if self.scale == "group" else 1)
