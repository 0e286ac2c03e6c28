import numpy as np

from sparring.credit.estimator import with_settings
from sparring.credit.groups import EpisodeFormula, Groups, Singleton
from sparring.tables import Floats


@with_settings
class RLOO(EpisodeFormula):
    """Leave-one-out baseline: the return minus the mean of the group's other rollouts, which is unbiased.

        A = R - mean(the other R)

    Paper: arXiv:2402.14740.
    Follows: verl's code.
    """

    singleton: Singleton = "zero"

    def scores(self, groups: Groups) -> Floats:
        return groups.centred * groups.size / np.maximum(groups.size - 1, 1)
