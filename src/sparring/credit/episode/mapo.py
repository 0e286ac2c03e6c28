from pydantic import PositiveFloat
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.credit.estimator import CONSTANT, ORDER
from sparring.credit.groups import EpisodeFormula, Groups
from sparring.tables.table import Floats


@dataclass(frozen=True, kw_only=True, config=STRICT)
class MAPO(EpisodeFormula):
    """Mixed advantage: blends GRPO's z-score with the relative deviation, by how certain a task's outcome is.

        A = w * z + (1 - w) * (R - mean(R)) / (mean(R) + eps),  w = 4p(1 - p),  p = the share of R = 1

    Returns must not be negative, and a group of one is an error.

    Paper: arXiv:2509.18849.
    Follows: the authors' code as we read it; it does not run as published.
    """

    claims = (ORDER, CONSTANT)
    eps: PositiveFloat = 1e-6

    def scores(self, groups: Groups) -> Floats:
        groups.refuse_singletons("mapo")
        groups.require_returns("mapo", 0)
        share = groups.mean(groups.returns == 1)
        uncertainty = 4 * share * (1 - share)
        return uncertainty * groups.z(self.eps) + (1 - uncertainty) * groups.centred / (
            groups.mean(groups.returns) + self.eps
        )
