from typing import Literal

import numpy as np
from pydantic import PositiveFloat

from sparring.credit import maths
from sparring.credit.estimator import CONSTANT, ORDER, Scale, with_settings
from sparring.credit.groups import EpisodeFormula, Groups, Singleton
from sparring.tables import Floats


@with_settings
class AGRAE(EpisodeFormula):
    """Asymmetric GRPO: weights easy tasks first and hard ones later, and damps early positive advantages.

        B = z / 2 * (w / (sqrt(p) + eps) + (1 - w) / (e + eps)),  A = B * min(1, w / alpha) where B > 0, else B

    p is the group's mean return and w the batch's. Returns must be from 0 to 1.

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

    def scores(self, groups: Groups) -> Floats:
        groups.require_returns("a-grae", 0, 1)
        success_rate = groups.mean(groups.returns)
        if self.variant == "paper":
            level, hardness = maths.mean(success_rate, groups.batch), np.sqrt(1 - success_rate)
        else:
            success_rate = np.where(groups.alone, 0.0, success_rate)
            level, hardness = maths.mean(success_rate, groups.batch, 1 / groups.size), 1 - np.sqrt(success_rate)
        z = groups.z(self.eps) if self.scale == "group" else groups.centred
        scores = z / 2 * (level / (np.sqrt(success_rate) + self.eps) + (1 - level) / (hardness + self.eps))
        return np.where(scores > 0, scores * np.minimum(1, level / self.alpha), scores)
