import numpy as np
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.credit.chain import rewards_to_go
from sparring.credit.estimator import Formula, Fraction
from sparring.credit.maths import centre
from sparring.tables import Steps
from sparring.tables.table import Floats


@dataclass(frozen=True, kw_only=True, config=STRICT)
class StateBaseline(Formula):
    """Tabular value baseline: the reward-to-go minus its leave-one-out mean at the same observation.

        A_t = G_t - mean(G over the rows of other episodes with this game, agent and observation)

    With no such row the baseline is the agent's mean over other episodes, and then 0. Leaving the row's own episode out
    keeps the baseline independent of the action that it judges.

    Paper: none.
    Follows: our own design.

    Attributes:
        gamma: Discount per decision of the agent.
    """

    needs = ("observation",)
    gamma: Fraction = 1.0

    def advantages(self, steps: Steps) -> Floats:
        returns = advantage = rewards_to_go(steps, self.gamma)
        role = ("game", "agent", "policy")
        for columns in (role, (*role, "observation")):  # the finer baseline wins where it exists
            pool, own = steps.ids(*columns), steps.ids(*columns, "group", "episode")
            centred = centre(returns, pool)
            others = np.bincount(pool)[pool] - np.bincount(own)[own]
            total = np.bincount(pool, centred)[pool] - np.bincount(own, centred)[own]
            advantage = np.where(others > 0, centred - total / np.maximum(others, 1), advantage)
        return advantage
