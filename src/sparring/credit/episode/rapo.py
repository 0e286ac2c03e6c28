import numpy as np
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.credit import maths
from sparring.credit.groups import Cohorts, EpisodeFormula
from sparring.tables.table import Floats


@dataclass(frozen=True, kw_only=True, config=STRICT)
class RAPO(EpisodeFormula):
    """GRPO, scaled up to make good the groups that gave no signal.

        A = groups / groups with a signal * (R - mean(R)) / std(R),  with ddof 0

    Paper: "Fathom-DeepResearch", arXiv:2509.24107.
    Follows: the paper's advantage; its rules for sampling are left out.
    """

    def scores(self, cohorts: Cohorts) -> Floats:
        centred = maths.centre(cohorts.returns, cohorts.cohort)
        spread = maths.deviation(centred, cohorts.cohort, ddof=0)
        with_signal = maths.mean(np.sign(spread), cohorts.batch, 1 / cohorts.size)
        return centred / np.where(spread > 0, spread * with_signal, 1)
