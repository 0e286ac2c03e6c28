from collections.abc import Collection
from typing import Literal

import numpy as np

from sparring.credit import maths
from sparring.credit.chain import Chain
from sparring.credit.estimator import ORDER, Formula, pools, with_settings
from sparring.tables import Floats, Steps, combine


@with_settings
class Blockwise(Formula):
    """Blockwise advantage: each block of text is credited with its own reward, minus a stratified baseline.

        A_t = r_t - mean(r over the group's rows with the same t and stratum)

    `stratum` is an outcome of the earlier blocks, such as whether the answer was right; only you can give it. The
    other baselines are the mean at this t over the `group` or the `batch`, and `none`.

    Paper: arXiv:2602.10231.
    Follows: the paper.
    """

    claims = (ORDER,)
    baseline: Literal["outcome", "group", "batch", "none"] = "outcome"

    @property
    def needs(self) -> Collection[str]:
        return ("stratum",) if self.baseline == "outcome" else ()

    @property
    def grouped(self) -> bool:  # type: ignore[override]
        return self.baseline in ("outcome", "group")

    def advantages(self, steps: Steps) -> Floats:
        reward, block = steps["reward"].astype(np.float64), Chain.of(steps).index
        if self.baseline == "none":
            return reward
        pool = combine(steps.ids("policy", "game", "agent") if self.baseline == "batch" else pools(steps), block)
        if self.baseline == "outcome":
            pool = combine(pool, steps.ids("stratum") * (block > 0))
        return maths.centre(reward, pool)
