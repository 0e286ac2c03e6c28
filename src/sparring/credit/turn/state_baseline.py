import numpy as np

from sparring.credit import maths
from sparring.credit.chain import rewards_to_go
from sparring.credit.estimator import Formula, Fraction, with_settings
from sparring.tables import Floats, Steps


@with_settings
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
            centred = maths.centre(returns, pool)
            others = maths.count(pool) - maths.count(own)
            total = maths.total(centred, pool) - maths.total(centred, own)
            advantage = np.where(others > 0, centred - total / np.maximum(others, 1), advantage)
        return advantage
