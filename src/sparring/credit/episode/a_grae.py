from typing import Literal

import numpy as np
from pydantic import PositiveFloat
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.credit import maths
from sparring.credit.estimator import CONSTANT, ORDER, Scale
from sparring.credit.groups import Cohorts, EpisodeFormula, Singleton
from sparring.tables.table import Floats


@dataclass(frozen=True, kw_only=True, config=STRICT)
class AGRAE(EpisodeFormula):
    """Weights easy tasks first and hard ones later, and damps early successes. Returns must be from 0 to 1.

        B = z / 2 * (w / (sqrt(p) + eps) + (1 - w) / (e + eps)),  A = B * min(1, w / alpha) where B > 0, else B

    p is the group's mean return and w the batch's.

    Paper: arXiv:2602.05548.
    Follows: the paper, where e = sqrt(1 - p). The variant `code` follows the authors' code, in which e = 1 - sqrt(p)
    and w counts each group once.
    """

    claims = (ORDER, CONSTANT)
    variant: Literal["paper", "code"] = "paper"
    alpha: PositiveFloat = 1.0
    scale: Scale = "group"
    eps: PositiveFloat = 1e-6
    singleton: Singleton = "zero"

    def scores(self, cohorts: Cohorts) -> Floats:
        cohorts.require_returns("a-grae", 0, 1)
        ease = cohorts.mean(cohorts.returns)
        if self.variant == "paper":
            level, hardness = maths.mean(ease, cohorts.batch), np.sqrt(1 - ease)
        else:
            ease = np.where(cohorts.alone, 0.0, ease)
            level, hardness = maths.mean(ease, cohorts.batch, 1 / cohorts.size), 1 - np.sqrt(ease)
        z = cohorts.z(self.eps) if self.scale == "group" else cohorts.centred
        scores = z / 2 * (level / (np.sqrt(ease) + self.eps) + (1 - level) / (hardness + self.eps))
        return np.where(scores > 0, scores * np.minimum(1, level / self.alpha), scores)
