"""Learners that take many small steps on transitions from a replay buffer, from data, or from both."""

from abc import abstractmethod
from collections import defaultdict
from contextlib import AbstractContextManager
from typing import ClassVar

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from sparring.core.errors import SparringError
from sparring.learn.algorithms.base import Metrics, configurable
from sparring.learn.algorithms.common.network_learner import NetworkLearner
from sparring.learn.algorithms.common.replay import ReplayBuffer
from sparring.learn.optim import diverged
from sparring.learn.transitions import Trajectories, Transitions
from sparring.tables import Steps


@configurable
class OffPolicy(NetworkLearner):
    """A subclass says what one `step` is.

    Attributes:
        gradient_steps: In each update.
        batch_size: Transitions in each of those. For a team, one is a whole step.
        buffer: How many of the latest transitions are kept.
        warmup: Until there have been so many, play is random and nothing is learnt.
        n_step: A transition spans up to so many of an agent's decisions.
        max_value: A run whose values pass this has diverged, and stops.
    """

    team: ClassVar[bool] = False  # transitions are [steps, agents]

    gradient_steps: PositiveInt = 50
    batch_size: PositiveInt = 256
    buffer: PositiveInt = 1_000_000
    warmup: NonNegativeInt = 0
    n_step: PositiveInt = 1
    max_value: PositiveFloat = 1e6

    @abstractmethod
    def step(self, batch: Transitions) -> Metrics:
        """The metrics are averaged over an update."""

    def before_first_step(self) -> None:
        """Called once, when there is first something to learn from."""

    @property
    def warming_up(self) -> bool:
        return self.plays and self.replay.added < self.warmup

    def read_data(self) -> None:
        super().read_data()
        if self.team:
            self.require_team()
        self.replay, self.logged = ReplayBuffer(self.buffer), self.transitions(self.data) if self.data else None
        if self.data and not self.logged:
            raise SparringError("No row of the data says what came next. A truncated row needs `next_features`.")

    def transitions(self, trajectories: Trajectories) -> Transitions:
        return trajectories.usable(self.n_step, team=self.team)

    def exploring(self) -> AbstractContextManager[None]:
        return self.policy.exploring(1.0, random_share=self.warming_up)

    def learn(self, steps: Steps) -> Metrics:
        first = self.warming_up or not self.updates
        if self.plays:
            self.replay.add(self.transitions(self.trajectories(steps)))
        if self.warming_up or not (self.logged or self.replay):
            return {}
        if first:
            self.before_first_step()
        logged = defaultdict[str, list[float]](list)
        for index in range(self.gradient_steps):
            self.steps_taken = self.updates * self.gradient_steps + index
            for name, value in self.step(self.batch()).items():
                logged[name].append(value.item() if isinstance(value, Tensor) else value)
        return {name: sum(values) / len(values) for name, values in logged.items()}

    def batch(self) -> Transitions:
        """Uniform over the data and the buffer together."""
        if not (self.logged and self.replay):
            return (self.logged or self.replay).sample(self.batch_size, self.rng)
        places = torch.randint(len(self.logged) + len(self.replay), (self.batch_size,), generator=self.rng)
        old = places[places < len(self.logged)]
        return Transitions.joined(self.logged.take(old), self.replay.sample(self.batch_size - len(old), self.rng))

    def watched(self, values: Tensor) -> float:
        """Their mean, unless they have diverged."""
        low, high = (x.item() for x in values.detach().aminmax())
        if not max(-low, high) <= self.max_value:
            raise diverged(f"a value has reached {max(-low, high):.3g}, past learner.max_value")
        return values.detach().mean().item()
