from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from sparring.learn.algorithms.base import Metrics, configurable
from sparring.learn.algorithms.imitation.inverse import InverseRL, soft_value
from sparring.learn.transitions import Transitions
from sparring.policies.network.distributions import gather_action

Source = Literal["expert", "rollout", "both"]


@configurable
class MAMQL(InverseRL):
    """Multi-agent marginal Q-learning: a policy and a reward for each agent, from demonstrations without rewards.

        r = Q(s, a) - gamma * V(s'),  w = V(s) - gamma * V(s'),  V = logsumexp Q,  policy = softmax Q
        loss = -mean_expert r + mean_value_on w + chi2 * mean_chi2_on r^2
        reward model: mean (R(s, a) - r)^2 + reward_penalty * mean R(s, a)^2

    The reward model is given only the agent's own action: over joint actions the loss is least where the others'
    make no difference.

    Paper: arXiv:2503.04679.
    Follows: the authors' code for the loss, in which it is IQ-Learn for each agent on shared play. Their settings leave
    it without a lower bound, so the defaults are IQ-Learn's. The reward model is our own reading.

    Attributes:
        value_on, chi2_on: The rows that each term is averaged over: `expert`, `rollout` or `both`. If both are
            `expert`, nothing is played and no game is needed.
        chi2: Bounds the rewards, and flattens the policy. Lower it where rewards are large.
        reward_penalty: Shrinks the reward model by 1 / (1 + this).
    """

    buffer: PositiveInt = 33_200
    value_on: Source = "both"
    chi2_on: Source = "both"
    chi2: NonNegativeFloat = 0.05
    reward_penalty: NonNegativeFloat = 0.01

    def __post_init__(self) -> None:
        self.plays = not self.value_on == self.chi2_on == "expert"

    def build(self) -> None:
        super().build()
        self.reward_optimizer = self.adam(self.reward)

    def step(self, batch: Transitions) -> Metrics:
        both = self.policy.head(*(torch.stack(pair) for pair in zip(batch.inputs, batch.next_inputs, strict=True)))
        q, (value, after) = gather_action(both.logits[0], batch.action), soft_value(both)
        later = batch.discount * after
        loss = critic_loss(q - later, value - later, self.batch_size, self.chi2, self.value_on, self.chi2_on)
        modelled = self.reward(batch.features, batch.seat, batch.action)[0]
        fit = reward_loss(modelled, (q - later).detach(), self.reward_penalty)
        self.minimize(self.reward_optimizer, fit)
        metrics = {"loss": loss, "reward_loss": fit, "value": self.checked_mean(torch.stack([q, value]))}
        return metrics | {"grad_norm": self.minimize(self.optimizer, loss)}


def critic_loss(r: Tensor, w: Tensor, experts: int, chi2: float, value_on: Source, chi2_on: Source) -> Tensor:
    """IQ-Learn's loss. The first rows are the `experts`', and the rest are rollouts."""
    rows = {"expert": slice(experts), "rollout": slice(experts, None), "both": slice(None)}
    return -r[:experts].mean() + w[rows[value_on]].mean() + chi2 * r[rows[chi2_on]].square().mean()


def reward_loss(modelled: Tensor, implied: Tensor, penalty: float) -> Tensor:
    return ((modelled - implied).square() + penalty * modelled.square()).mean()
