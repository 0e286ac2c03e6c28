import numpy as np
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.credit import maths
from sparring.credit.groups import EpisodeFormula, Groups, Singleton
from sparring.tables.table import Floats


@dataclass(frozen=True, kw_only=True, config=STRICT)
class OPO(EpisodeFormula):
    """Optimal reward baseline: the return minus the group's mean return, weighted by each rollout's length L.

        A = R - sum(L * R) / sum(L)

    Paper: arXiv:2505.23585.
    Follows: verl's code.
    """

    singleton: Singleton = "zero"

    def scores(self, groups: Groups) -> Floats:
        return np.where(groups.alone, groups.returns, maths.centre(groups.returns, groups.group, groups.lengths))
