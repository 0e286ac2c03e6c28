from typing import Annotated, Literal

import numpy as np
from pydantic import Field, PositiveFloat
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.credit import maths
from sparring.credit.groups import Cohorts, EpisodeFormula, Singleton
from sparring.tables.table import Floats


@dataclass(frozen=True, kw_only=True, config=STRICT)
class QAE(EpisodeFormula):
    """A quantile as the baseline, so that hard tasks only reward successes and easy ones only punish failures.

        A = (R - the group's k-quantile of R) / (std(R) + eps)

    Paper: arXiv:2509.22611.
    Follows: the paper with `inverted-cdf`, and with `linear` the authors' code, whose baseline can fall between a
    failure and a success.
    """

    k: Annotated[float, Field(gt=0, lt=1)] = 0.4
    interpolation: Literal["inverted-cdf", "linear"] = "inverted-cdf"
    eps: PositiveFloat = 1e-6
    singleton: Singleton = "zero"

    def scores(self, cohorts: Cohorts) -> Floats:
        size, rank = cohorts.size, maths.rank(cohorts.centred, cohorts.cohort)
        linear = self.interpolation == "linear"
        place = self.k * (size - 1) if linear else np.maximum(np.ceil(self.k * size - 1e-9), 1) - 1
        below, above = (maths.total(cohorts.centred * (rank == f(place)), cohorts.cohort) for f in (np.floor, np.ceil))
        baseline = np.where(cohorts.alone, 0.0, below + place % 1 * (above - below))
        return (cohorts.centred - baseline) / (cohorts.std + self.eps)
