from collections.abc import Collection

from sparring.credit import maths
from sparring.credit.chain import rewards_to_go
from sparring.credit.estimator import ORDER, Formula, Fraction, batches, with_settings
from sparring.tables import Floats, Steps


@with_settings
class RewardToGo(Formula):
    """REINFORCE: the reward-to-go, with no baseline.

        A_t = G_t

    It is unbiased at gamma 1, and noisy.

    Paper: Williams 1992.
    Follows: verl's code, with one position for each row.

    Attributes:
        gamma: Discount per decision of the agent.
        whiten: Standardise over all rows of the batch.
    """

    gamma: Fraction = 1.0
    whiten: bool = False

    @property
    def invariances(self) -> Collection[str]:
        return super().invariances if self.whiten else (ORDER,)

    def advantages(self, steps: Steps) -> Floats:
        returns = rewards_to_go(steps, self.gamma)
        return maths.whiten(returns, batches(steps)) if self.whiten else returns
