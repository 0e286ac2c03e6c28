import numpy as np

from sparring.credit import maths
from sparring.credit.estimator import with_settings
from sparring.credit.groups import EpisodeFormula, Groups
from sparring.tables import Floats


@with_settings
class RAPO(EpisodeFormula):
    """GRPO's z-score, scaled up by the inverse share of groups whose returns are not all equal.

        A = groups / groups with a signal * (R - mean(R)) / std(R),  with ddof 0

    The recipe `rapo` adds the paper's two rules for sampling: a task is pruned once nine in ten of a group succeed, and
    its latest success replaces one member of a group that all failed.

    Paper: "Fathom-DeepResearch", arXiv:2509.24107.
    Follows: the paper. One threshold of success for both rules is our own, as is the return of tasks when none is left.
    """

    def scores(self, groups: Groups) -> Floats:
        centred = maths.centre(groups.returns, groups.group)
        spread = maths.deviation(centred, groups.group, ddof=0)
        with_signal = maths.mean(np.sign(spread), groups.batch, 1 / groups.size)
        return centred / np.where(spread > 0, spread * with_signal, 1)
