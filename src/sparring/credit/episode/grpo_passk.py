import numpy as np
from pydantic import PositiveFloat

from sparring.credit import maths
from sparring.credit.estimator import Scale, with_settings
from sparring.credit.groups import EpisodeFormula, Groups
from sparring.tables import Floats


@with_settings
class GRPOPassK(EpisodeFormula):
    """Pass@k advantage: only a group's best rollout is credited, with its margin over the second best.

        A = (best R - second best R) / (std(R) + eps)

    A tie for the best gives nothing, and a group of one is an error.

    Paper: arXiv:2503.19595.
    Follows: verl's code.
    """

    scale: Scale = "group"
    eps: PositiveFloat = 1e-6

    def scores(self, groups: Groups) -> Floats:
        groups.refuse_singletons("grpo-passk")
        best = maths.rank(-groups.centred, groups.group) == 0
        lead = groups.centred - maths.highest(np.where(best, -np.inf, groups.centred), groups.group)
        return np.where(best, lead, 0.0) / (groups.std + self.eps if self.scale == "group" else 1)
