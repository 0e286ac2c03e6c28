import numpy as np
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.credit.groups import Cohorts, EpisodeFormula, Singleton
from sparring.tables.table import Floats


@dataclass(frozen=True, kw_only=True, config=STRICT)
class RLOO(EpisodeFormula):
    """An episode's return less the mean of the others in its group, which is unbiased.

        A = R - mean(the other R)

    Paper: arXiv:2402.14740.
    Follows: verl's code.
    """

    singleton: Singleton = "zero"

    def scores(self, cohorts: Cohorts) -> Floats:
        return cohorts.centred * cohorts.size / np.maximum(cohorts.size - 1, 1)
