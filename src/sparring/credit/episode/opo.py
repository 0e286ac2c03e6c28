import numpy as np

from sparring.credit import maths
from sparring.credit.estimator import with_settings
from sparring.credit.groups import EpisodeFormula, Groups, Singleton
from sparring.tables import Floats


@with_settings
class OPO(EpisodeFormula):
    """Optimal reward baseline: the return minus the group's mean return, weighted by each rollout's length L.

        A = R - sum(L * R) / sum(L)

    Paper: arXiv:2505.23585.
    Follows: verl's code.
    """

    singleton: Singleton = "zero"

    def scores(self, groups: Groups) -> Floats:
        return np.where(groups.alone, groups.returns, maths.centre(groups.returns, groups.group, groups.lengths))
