from pydantic import PositiveFloat

from sparring.credit.estimator import CONSTANT, ORDER, with_settings
from sparring.credit.groups import EpisodeFormula, Groups
from sparring.tables import Floats


@with_settings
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
        mean = groups.mean(groups.returns)
        return uncertainty * groups.z(self.eps) + (1 - uncertainty) * groups.centred / (mean + self.eps)
