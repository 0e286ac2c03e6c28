from pydantic import PositiveFloat
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.credit.estimator import CONSTANT, ORDER
from sparring.credit.groups import Cohorts, EpisodeFormula
from sparring.tables.table import Floats


@dataclass(frozen=True, kw_only=True, config=STRICT)
class MAPO(EpisodeFormula):
    """GRPO, leaning on the relative deviation where a task's outcome is nearly certain.

        A = w * z + (1 - w) * (R - mean(R)) / (mean(R) + eps),  w = 4p(1 - p),  p = the share of R = 1

    Returns must not be negative, and a group of one is an error.

    Paper: arXiv:2509.18849.
    Follows: the authors' code as we read it; it does not run as published.
    """

    claims = (ORDER, CONSTANT)
    eps: PositiveFloat = 1e-6

    def scores(self, cohorts: Cohorts) -> Floats:
        cohorts.require_company("mapo")
        cohorts.require_returns("mapo", 0)
        share = cohorts.mean(cohorts.returns == 1)
        doubt = 4 * share * (1 - share)
        return doubt * cohorts.z(self.eps) + (1 - doubt) * cohorts.centred / (cohorts.mean(cohorts.returns) + self.eps)
