"""QMIX and VDN. The team's value never falls when an agent's own rises, so each may act greedily alone."""

from contextlib import AbstractContextManager
from typing import ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, field_validator
from torch import Tensor, nn

from sparring.credit.estimator import Fraction
from sparring.learn.algorithms.base import DataUse, Metrics, configurable
from sparring.learn.algorithms.common.network_learner import OffPolicyLearner
from sparring.learn.schedule import Schedule
from sparring.learn.transitions import Transitions
from sparring.policies.network.distributions import gather_action
from sparring.policies.network.layers import EnsembleMLP, MLPShape, TargetNetwork

_WIDTH = 32


class SumMixer(nn.Module):
    """VDN's mixer: the sum of the agents' values."""

    def forward(self, q: Tensor, state: Tensor) -> Tensor:
        return q.sum(-1)


class NoMixer(nn.Module):
    """Independent Q-learning: each agent's value stands alone."""

    def forward(self, q: Tensor, state: Tensor) -> Tensor:
        return q


class MonotoneMixer(nn.Module):
    """QMIX's mixer: a network of one hidden layer, whose weights hypernetworks make from the state."""

    def __init__(self, agents: int, state_width: int, hidden: tuple[int, ...], generator: torch.Generator) -> None:
        super().__init__()
        parts = (agents * _WIDTH, hidden), (_WIDTH, ()), (_WIDTH, hidden), (1, (_WIDTH,))
        self.makers = nn.ModuleList(
            EnsembleMLP(state_width, outputs, MLPShape(layers), generator) for outputs, layers in parts
        )

    def forward(self, q: Tensor, state: Tensor) -> Tensor:
        """[steps, ..., agents] and [steps, width] to [steps, ...]"""
        w1, b1, w2, v = (maker(state)[0] for maker in self.makers)
        return mixed(q, w1.unflatten(1, (-1, _WIDTH)), b1, w2, v[:, 0])


def mixed(q: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, v: Tensor) -> Tensor:
    """`w1` is [steps, agents, hidden], `b1` and `w2` are [steps, hidden], and `v` is [steps]."""
    hidden = nn.functional.elu(q.reshape(len(q), -1, q.shape[-1]) @ w1.abs() + b1[:, None])
    return ((hidden * w2.abs()[:, None]).sum(-1) + v[:, None]).reshape(q.shape[:-1])


@configurable
class MixedQ(OffPolicyLearner):
    """Double Q-learning of a team's value. The policy's outputs are its agents' own values, so it plays greedily."""

    team: ClassVar = True
    action_kinds: ClassVar = ("listed",)

    learning_rate: Schedule = 5e-4  # type: ignore[assignment]
    max_grad_norm: NonNegativeFloat = 10.0
    mixer: Literal["monotone", "sum"] = "monotone"
    target_rate: Fraction = 0.005

    def build(self) -> None:
        self.policy.temperature = 0.0
        self.mix = self.build_mixer()
        self.target, self.target_mix = TargetNetwork(self.policy.module), TargetNetwork(self.mix)
        self.optimizer = self.adam(self.policy.module, self.mix)

    def build_mixer(self) -> nn.Module:
        """A module that makes the team's value from its agents' values and the state."""
        if self.mixer != "monotone":
            return SumMixer() if self.team else NoMixer()
        hidden = (64,) if self.critic_hidden is None else self.critic_hidden
        return MonotoneMixer(len(self.layout.agents), self.layout.state_width, hidden, self.rng)

    def agent_values(self, network: nn.Module, features: Tensor, seat: Tensor) -> Tensor:
        """[steps, agents, actions], from the policy's module or its target. One more axis may lead, for the mixer."""
        return network(features, seat)[0]

    @torch.no_grad()
    def targets(self, batch: Transitions) -> Tensor:
        """y, with the next actions that the policy likes best, at the values that the target networks give them."""
        best = self.policy.head(*batch.next_inputs).logits.argmax(-1)
        own = gather_action(self.agent_values(self.target, batch.next_features, batch.seat), best)
        later = self.target_mix(own, batch.states()[1])
        return batch.team_target(later) if self.team else batch.reward + batch.discount * later

    def step(self, batch: Transitions) -> Metrics:
        y, own = self.targets(batch), self.agent_values(self.policy.module, batch.features, batch.seat)
        value = self.mix(gather_action(own, batch.action), batch.states()[0])
        metrics = {"value": self.checked_mean(value), **self.losses(batch, own, value, (value - y).square().mean())}
        metrics["grad_norm"] = self.minimize(self.optimizer, metrics["loss"])
        self.target.soft_update(self.target_rate)
        self.target_mix.soft_update(self.target_rate)
        return metrics

    def losses(self, batch: Transitions, own: Tensor, value: Tensor, error: Tensor) -> Metrics:
        """Metrics, of which `loss` is minimised.

        `own` is [steps, agents, actions], and `value` the team's for the actions taken.
        """
        return {"loss": error}


@configurable
class QMIX(MixedQ):
    """QMIX: Q-learning for a team, whose value is a monotonic function of its agents' own. For listed actions.

        Q = elu(q |W1| + b1) |w2| + v,  y = r + gamma * Q_target(s', each agent's best action),  loss: (Q - y)^2

    q holds the agents' values, networks make W1, b1, w2 and v from the state, and r is the agents' mean reward.

    Paper: arXiv:1803.11485.
    Follows: the authors' code for the mixer and the loss. Unlike there, the agents are feed-forward and remember
    nothing, batches are steps and not episodes, the optimiser is Adam, and targets follow at every step.

    Attributes:
        mixer: `monotone`, `sum` for VDN, or `none` for DQN: each agent then learns from its own reward, and agents may
            take turns.
        epsilon: The share of actions in training that are random, or a schedule.
        target_rate: The share of the way to the networks that their targets go at each step.
        critic_hidden: The widths of the layers that make W1 and w2. By default one of 64.
    """

    data_use: ClassVar[DataUse] = "optional"

    mixer: Literal["monotone", "sum", "none"] = "monotone"  # type: ignore[assignment]
    epsilon: Schedule = Schedule(start=1.0, end=0.05)

    @property
    def team(self) -> bool:  # type: ignore[override]
        return self.mixer != "none"

    @field_validator("epsilon")
    @classmethod
    def _at_most_one(cls, epsilon: Schedule) -> Schedule:
        if max(epsilon.start, epsilon.end or 0) > 1:
            raise ValueError("it is a share of the actions, so it cannot pass 1")
        return epsilon

    def exploring(self) -> AbstractContextManager[None]:
        return self.policy.exploring(0.0, 1.0 if self.warming_up else self.current(self.epsilon))
