from typing import ClassVar

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from sparring.learn.algorithms.base import Metrics, configurable
from sparring.learn.algorithms.online.qmix import MixedQ
from sparring.learn.schedule import Schedule
from sparring.learn.transitions import Transitions
from sparring.policies.network.distributions import Categorical, gather_action

_FLOOR = 1e-5  # under each probability in a KL divergence


@configurable
class CFCQL(MixedQ):
    """Conservative QMIX from a team's logs. It penalises actions that they lack, by no more in a larger team.

        loss = (Q - y)^2 / 2 + penalty_coef * (sum_i w_i * logsumexp_b c_i(b) - Q)
        w = softmax_i(focus * KL(softmax(c_i), a clone of agent i))

    c_i(b) is Q with agent i's logged action replaced by b. The clone is trained alongside.

    Paper: arXiv:2309.12696.
    Follows: the authors' code for the penalty. The rest is our `qmix`, so y spans `n_step` steps in place of their
    TD(0.6).

    Attributes:
        penalty_coef: The weight of the penalty, on the scale of the rewards. 0 is plain QMIX, and a large one clones.
        focus: How much more an agent is penalised for being further from its logs. 0: all alike.
        mixer, target_rate, critic_hidden: As in `qmix`.
    """

    plays = False
    data_use: ClassVar = "needed"

    learning_rate: Schedule = 1e-3  # type: ignore[assignment]
    penalty_coef: NonNegativeFloat = 1.0
    focus: NonNegativeFloat = 5.0

    def build(self) -> None:
        super().build()
        self.clone = self.policy.build(self.rng)
        self.clone_optimizer = self.adam(self.clone)

    def losses(self, batch: Transitions, own: Tensor, value: Tensor, error: Tensor) -> Metrics:
        cloned = Categorical(self.clone(batch.features, batch.seat)[0], batch.legal)
        self.minimize(self.clone_optimizer, -cloned.log_prob(batch.action).mean())
        state, _ = batch.states()
        values = Categorical(counterfactuals(self.mix, own, batch.action, state), batch.legal)
        conservative = penalty(values, value, cloned, self.focus).mean()
        return {"loss": error / 2 + self.penalty_coef * conservative, "value_loss": error, "penalty": conservative}


def counterfactuals(mix: nn.Module, own: Tensor, action: Tensor, state: Tensor) -> Tensor:
    """[steps, agents, actions]: the team's value if that agent alone had taken that action."""
    replaced = torch.eye(own.shape[1], dtype=torch.bool)[:, None]
    return mix(own[..., None].where(replaced, gather_action(own, action)[:, None, None]), state)


def penalty(values: Categorical, value: Tensor, cloned: Categorical, focus: float) -> Tensor:
    """[steps], from the counterfactual `values` and the `value` of the logged actions."""
    greedy, logged = (head.log_probs.detach().exp() + _FLOOR for head in (values, cloned))
    weights = (focus * (greedy * (greedy / logged).log()).sum(-1)).softmax(-1)
    return (weights * values.logits.logsumexp(-1)).sum(-1) - value
