from typing import Annotated, Literal

import numpy as np
from pydantic import Field, PositiveFloat

from sparring.credit import maths
from sparring.credit.estimator import with_settings
from sparring.credit.groups import EpisodeFormula, Groups, Singleton
from sparring.tables import Floats


@with_settings
class QAE(EpisodeFormula):
    """Quantile baseline: the return minus a quantile of its group's returns, over their std.

        A = (R - the group's k-quantile of R) / (std(R) + eps)

    So a hard task only rewards its successes, and an easy one only punishes its failures.

    Paper: arXiv:2509.22611.
    Follows: the paper with `inverted-cdf`, and with `linear` the authors' code, whose baseline can fall between a
    failure and a success.
    """

    k: Annotated[float, Field(gt=0, lt=1)] = 0.4
    interpolation: Literal["inverted-cdf", "linear"] = "inverted-cdf"
    eps: PositiveFloat = 1e-6
    singleton: Singleton = "zero"

    def scores(self, groups: Groups) -> Floats:
        size, rank = groups.size, maths.rank(groups.centred, groups.group)
        linear = self.interpolation == "linear"
        place = self.k * (size - 1) if linear else np.maximum(np.ceil(self.k * size - 1e-9), 1) - 1
        below, above = (maths.total(groups.centred * (rank == f(place)), groups.group) for f in (np.floor, np.ceil))
        baseline = np.where(groups.alone, 0.0, below + place % 1 * (above - below))
        return (groups.centred - baseline) / (groups.std + self.eps)
