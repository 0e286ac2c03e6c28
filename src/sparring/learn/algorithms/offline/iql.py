from math import log
from typing import Annotated, ClassVar, cast

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from sparring.credit.estimator import Fraction
from sparring.learn.algorithms.base import Metrics, configurable
from sparring.learn.algorithms.common.network_learner import OffPolicyLearner
from sparring.learn.transitions import Transitions
from sparring.policies.network.distributions import SquashedGaussian
from sparring.policies.network.layers import AgentMLP, TargetNetwork


@configurable
class IQL(OffPolicyLearner):
    """Implicit Q-learning (IQL): offline RL that improves on a log, and never asks what an action outside it is worth.

        u = min Q_target(s, a) - V(s),  V: |expectile - [u < 0]| * u^2,  critics: (Q - r - gamma * V(s'))^2,
        actor: -min(exp(beta * u), max_weight) * log pi(a | s)

    Paper: arXiv:2110.06169; RIQL, arXiv:2310.12955.
    Follows: the authors' code: IQL's for the losses, and RIQL's for the last five settings, without its clamp on the
    targets. Over a box the policy is our squashed normal.

    Attributes:
        expectile: 0.5 values the log's own play. Towards 1, V is that of the best logged action.
        beta: How much more the better actions are imitated, per unit of reward. 0 is cloning.
        max_weight: No action counts more than this many average ones.
        target_rate: The share of the way to the critics that their targets go at each step.
        critics: How many there are.
        quantile: Of their values, this one takes the place of the min.
        sigma: Beyond 1 / sigma^2, a critic's error counts in proportion and not squared. By default never.
        standardize: Scale each feature to mean 0 and std 1 over the log. The policy is saved with its scale, and
            one that has been trained before keeps what it has.
        squared_error: Over a box, fit the policy's mean by its squared distance from the logged action.
    """

    plays = False
    data_use: ClassVar = "needed"

    expectile: Annotated[float, Field(gt=0, lt=1)] = 0.7
    beta: NonNegativeFloat = 3.0
    max_weight: PositiveFloat = 100.0
    target_rate: Fraction = 0.005
    critics: PositiveInt = 2
    quantile: Fraction = 0.0
    sigma: PositiveFloat | None = None
    standardize: bool = False
    squared_error: bool = False

    def build(self) -> None:
        self.critic = self.build_q_network(self.critics)
        self.value = self.build_value_network()
        if self.standardize:
            new = [] if self.policy.trained else [cast(AgentMLP, self.policy.module)]
            for layers in (self.critic.layers, self.value, *new):
                layers.standardize(cast(Transitions, self.logged).features)
        self.target, self.optimizer = TargetNetwork(self.critic), self.adam(self.critic, self.value, self.policy.module)

    def step(self, batch: Transitions) -> Metrics:
        taken = batch.features, batch.seat, batch.action
        with torch.no_grad():
            y = batch.reward + batch.discount * self.value(batch.next_features, batch.seat)[0, :, 0]
        q, v = self.critic(*taken), self.value(batch.features, batch.seat)[0, :, 0]
        advantage = self.target(*taken).quantile(self.quantile, 0) - v
        weight = (self.beta * advantage.detach()).clamp(max=log(self.max_weight)).exp()
        value_loss = critic_loss(q - y, self.sigma).mean(-1).sum() + expectile_loss(advantage, self.expectile)
        loss = (weight * self.imitation_loss(batch)).mean()
        norm = self.minimize(self.optimizer, value_loss + loss)  # no two of the losses share a weight
        self.target.soft_update(self.target_rate)
        return {
            "value": self.checked_mean(q),
            "value_loss": value_loss,
            "loss": loss,
            "grad_norm": norm,
            "effective_share": weight.mean().square() / weight.square().mean().clamp(min=1e-30),
        }

    def imitation_loss(self, batch: Transitions) -> Tensor:
        """For each row, how badly the policy fits the logged action. The actor's loss is a weighted mean of it."""
        head, action = self.policy.head(*batch.inputs), batch.action
        if not (self.squared_error and self.layout.box):
            return -head.log_prob(action)
        spread = SquashedGaussian(torch.cat([head.mean.detach(), head.log_std], -1))  # fitted too, for sampling
        return (head.mean.tanh() - action).square().sum(-1) - spread.log_prob(action)


def expectile_loss(error: Tensor, expectile: float) -> Tensor:
    """The mean squared error, with the weight `expectile` on positive errors and the rest on negative ones."""
    return (torch.where(error < 0, 1 - expectile, expectile) * error.square()).mean()


def critic_loss(error: Tensor, sigma: float | None) -> Tensor:
    """For each error: its square, or Huber's loss divided by its threshold."""
    if sigma is None:
        return error.square()
    return smooth_l1_loss(error, torch.zeros_like(error), reduction="none", beta=sigma**-2)
