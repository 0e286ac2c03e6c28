from sparring.credit.chain import rewards_to_go
from sparring.credit.estimator import ORDER, Formula, with_settings
from sparring.tables import Floats, Steps


@with_settings
class ReMax(Formula):
    """Greedy baseline: the reward-to-go minus the return of one greedy rollout of the same task.

        A_t = G_t - greedy_return

    Paper: arXiv:2310.10505.
    Follows: verl's code.
    """

    needs = ("greedy_return",)
    claims = (ORDER,)

    def advantages(self, steps: Steps) -> Floats:
        return rewards_to_go(steps, 1) - steps["greedy_return"]
