import numpy as np
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.credit import maths
from sparring.credit.groups import Cohorts, EpisodeFormula, Singleton
from sparring.tables.table import Floats


@dataclass(frozen=True, kw_only=True, config=STRICT)
class OPO(EpisodeFormula):
    """An episode's return less the group's mean, with each episode weighted by its length L.

        A = R - sum(L * R) / sum(L)

    Paper: arXiv:2505.23585.
    Follows: verl's code.
    """

    singleton: Singleton = "zero"

    def scores(self, cohorts: Cohorts) -> Floats:
        return np.where(cohorts.alone, cohorts.returns, maths.centre(cohorts.returns, cohorts.cohort, cohorts.lengths))
