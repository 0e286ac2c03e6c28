import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from sparring.credit import maths
from sparring.credit.estimator import CONSTANT, ORDER, with_settings
from sparring.credit.groups import EpisodeFormula, Groups, Singleton
from sparring.tables import Floats


@with_settings
class ADORA(EpisodeFormula):
    """GRPO, down-weighted on tasks where no successful rollout is longer than the mean failure.

        A = z if the longest success is longer than the mean failure, else weight * z

    A success has R > `success_above`. Failures of `length_cap` tokens or more are not counted.

    Paper: arXiv:2602.10019.
    Follows: the authors' code (ShadeCloak/ADORA) of March 2025, which is older than the paper.
    """

    claims = (ORDER, CONSTANT)
    weight: NonNegativeFloat = 0.1
    success_above: float = 0.5
    length_cap: PositiveInt = 4054
    eps: PositiveFloat = 1e-6
    singleton: Singleton = "zero"

    def scores(self, groups: Groups) -> Floats:
        lengths, success = groups.lengths, groups.returns > self.success_above
        longest = maths.highest(np.where(success, lengths, -np.inf), groups.group)
        usual = groups.mean(lengths, ~success & (lengths < self.length_cap))
        return groups.z(self.eps) * np.where(longest > usual, 1, self.weight)
