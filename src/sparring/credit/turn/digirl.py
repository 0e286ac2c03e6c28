from collections.abc import Collection
from typing import Any

import numpy as np

from sparring.credit.chain import Chain, rewards_to_go
from sparring.credit.estimator import ORDER, Formula, Fraction, with_settings
from sparring.credit.groups import Groups
from sparring.credit.tokens import masked
from sparring.tables import Floats, Steps


@with_settings
class DigiRL(Formula):
    """DigiRL's filtered cloning: keeps the steps that made progress, in the episodes that most exceeded expectations.

        episode:  R - V(first state) >= its `quantile` over the batch
        step:     V(next state) - V(state) + r + G - margin > 0,  G = the discounted return from this step on
        A = 1 for a step that passes both; no other is in the loss

    The critic V learns the chance of success, which is also the value after an episode's last step. The loss
    `reinforce` clones what is kept. The recipe `digirl` makes the batch a store of past episodes.

    Paper: "DigiRL", arXiv:2406.11896.
    Follows: the authors' code, which we did not run. One critic with a squared loss in place of two is our own.

    Attributes:
        quantile: Taken for each agent of each game.
        curriculum: Successes on hard tasks come first. False ranks by R alone, as the authors' offline stage does.
        gamma: Discounts G.
        margin: What a step must gain.
        success_above: A return above this is a success.
    """

    claims = (ORDER,)
    clones = True
    quantile: Fraction = 0.9
    curriculum: bool = True
    gamma: Fraction = 0.5
    margin: float = 0.05
    success_above: float = 0.0

    @property
    def needs(self) -> Collection[str]:
        return ("value",)

    def advantages(self, steps: Steps) -> dict[str, Any]:
        groups, chain, value = Groups(steps), Chain.of(steps), steps["value"]
        success = groups.succeeded(self.success_above)[groups.trajectory] * 1.0
        gain = chain.following(value, success) - value + steps["reward"] + rewards_to_go(steps, self.gamma)
        expected = groups.total(value * (chain.index == 0)) if self.curriculum else 0
        passes = self._in_the_top(groups, groups.returns - expected)[groups.trajectory]
        kept = passes & ((gain - self.margin).round(9) > 0) & ~steps.flag("invalid")
        return masked(steps, kept * 1.0) | {"value_target": success}

    def _in_the_top(self, groups: Groups, scores: Floats) -> np.ndarray:
        scores, agent = scores.round(9), groups.steps.ids("policy", "game", "agent")[groups.first]
        bars = np.array([np.quantile(scores[agent == each], self.quantile) for each in range(agent.max() + 1)])
        return scores >= bars[agent]
