from collections.abc import Collection

from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.credit import maths
from sparring.credit.chain import rewards_to_go
from sparring.credit.estimator import ORDER, Formula, Fraction, batches
from sparring.tables import Steps
from sparring.tables.table import Floats


@dataclass(frozen=True, kw_only=True, config=STRICT)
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
