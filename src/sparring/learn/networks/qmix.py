from contextlib import AbstractContextManager
from typing import ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, field_validator
from pydantic.dataclasses import dataclass
from torch import Tensor

from sparring.learn.networks.critics import Target
from sparring.learn.networks.learner import SETTINGS, Fraction, Metrics
from sparring.learn.networks.mixers import Monotone, Sum
from sparring.learn.networks.off_policy import OffPolicy
from sparring.learn.networks.transitions import Transitions
from sparring.learn.schedule import Schedule, Scheduled
from sparring.policies.network.heads import chosen


@dataclass(kw_only=True, config=SETTINGS)
class MixedQ(OffPolicy):
    """Double Q-learning of a team's value. The policy's outputs are its agents' own values, so it plays greedily."""

    team: ClassVar = True
    action_kinds: ClassVar = ("listed",)

    learning_rate: Scheduled = 5e-4  # type: ignore[assignment]
    max_grad_norm: NonNegativeFloat = 10.0
    mixer: Literal["monotone", "sum"] = "monotone"
    target_rate: Fraction = 0.005

    def build(self) -> None:
        layout, hidden = self.layout, (64,) if self.critic_hidden is None else self.critic_hidden
        self.policy.temperature = 0.0
        self.mix = Sum() if self.mixer == "sum" else Monotone(len(layout.agents), layout.state_width, hidden, self.draw)
        self.target, self.target_mix = Target(self.policy.module), Target(self.mix)
        self.optimizer = self.adam(self.policy.module, self.mix)

    def step(self, batch: Transitions) -> Metrics:
        state, after = batch.states()
        with torch.no_grad():
            best = self.policy.head(*batch.after).logits.argmax(-1)
            y = batch.team_target(self.target_mix(chosen(self.target(batch.next_features, batch.seat)[0], best), after))
        own = self.policy.module(batch.features, batch.seat)[0]
        value = self.mix(chosen(own, batch.action), state)
        metrics = {"value": self.watched(value), **self.losses(batch, own, value, (value - y).square().mean())}
        metrics["grad_norm"] = self.descend(self.optimizer, metrics["loss"])
        self.target.follow(self.target_rate)
        self.target_mix.follow(self.target_rate)
        return metrics

    def losses(self, batch: Transitions, own: Tensor, value: Tensor, error: Tensor) -> Metrics:
        """`loss` is descended. `own` is [ticks, agents, moves], and `value` the team's for the moves that were made."""
        return {"loss": error}


@dataclass(kw_only=True, config=SETTINGS)
class QMIX(MixedQ):
    """Q-learning for a team, whose value is a rising function of its agents' own. For listed moves.

        Q = elu(q |W1| + b1) |w2| + v,  y = r + gamma * Q_target(s', each agent's best move),  loss: (Q - y)^2

    q holds the agents' values, networks make W1, b1, w2 and v from the state, and r is the agents' mean reward.

    Paper: arXiv:1803.11485.
    Follows: the authors' code for the mixer and the loss. Unlike there, the agents are feed-forward and remember
    nothing, batches are ticks and not episodes, the optimiser is Adam, and targets follow at every step.

    Attributes:
        mixer: `monotone`, or `sum` for VDN.
        epsilon: The share of moves in training that are random, or a schedule.
        target_rate: The share of the way to the networks that their targets go at each step.
        critic_hidden: The widths of the layers that make W1 and w2. By default one of 64.
    """

    data_use: ClassVar = "optional"

    epsilon: Scheduled = Schedule(start=1.0, end=0.05)

    @field_validator("epsilon")
    @classmethod
    def _a_share(cls, epsilon: Schedule) -> Schedule:
        if max(epsilon.start, epsilon.end or 0) > 1:
            raise ValueError("it is a share of the moves, so it cannot pass 1")
        return epsilon

    def sampling(self) -> AbstractContextManager[None]:
        return self.policy.exploring(0.0, 1.0 if self.warming_up else self.current(self.epsilon))
