from collections.abc import Collection

import numpy as np
from pydantic import NonNegativeFloat

from sparring.credit import maths
from sparring.credit.chain import Chain
from sparring.credit.estimator import ORDER, Formula, Fraction, batches, pools, with_settings
from sparring.tables import Floats, Steps, combine


@with_settings
class PositionBaseline(Formula):
    """Per-timestep baseline: the reward-to-go minus its mean over the group's rollouts that reach that step.

        A_t = G_t - mean(G_t over the episodes that reach step t)

    Paper: "ProRL", arXiv:2605.28293.
    Follows: the authors' code; taking `mean` and `std` from the batch is our own.

    Attributes:
        gamma: Discount per decision of the agent.
        center: First replace each reward by (r - mean) / max(std, 0.1), so that going on does not pay by itself.
        mean, std: By default those of the batch.
        stop_action: The action whose reward is left as it is.
    """

    grouped = True
    gamma: Fraction = 1.0
    center: bool = False
    mean: float | None = None
    std: NonNegativeFloat | None = None
    stop_action: str | int = "stop"

    @property
    def needs(self) -> Collection[str]:
        return ("action",) if self.center else ()

    @property
    def invariances(self) -> Collection[str]:
        return (ORDER,) if self.center else super().invariances

    def advantages(self, steps: Steps) -> Floats:
        chain, reward = Chain.of(steps), steps["reward"].astype(np.float64)
        if self.center:
            going = steps["action"].astype(str) != str(self.stop_action)
            pool = combine(batches(steps), going.astype(np.int64))
            centred = maths.centre(reward, pool)
            spread = np.maximum(maths.deviation(centred, pool) if self.std is None else self.std, 0.1)
            reward = np.where(going, (centred if self.mean is None else reward - self.mean) / spread, reward)
        return maths.centre(chain.sums(reward, self.gamma), combine(pools(steps), chain.index))
