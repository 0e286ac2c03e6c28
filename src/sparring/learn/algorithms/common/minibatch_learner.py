"""The base class of the learners that fit any policy to examples, by minibatch gradient descent."""

from abc import abstractmethod
from functools import lru_cache
from typing import ClassVar, Literal

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from sparring.core.seeding import derive
from sparring.distributed.sharding import total
from sparring.learn.algorithms.base import DataUse, Learner, Metrics, configurable, mean_metrics
from sparring.learn.algorithms.common.demonstrations import demonstrations
from sparring.learn.schedule import Schedule, default_rate
from sparring.learn.sources.dataset import has_pairs
from sparring.policies.base import Trainable
from sparring.tables import Steps
from sparring.tables.table import Ints


@configurable
class MinibatchLearner(Learner):
    """Minibatch gradient descent on examples. A subclass says what those are, and what their gradient is.

    Attributes:
        learning_rate: A number, or a schedule. By default 0.05 for a table, 3e-3 for a network, and else 1e-3.
        optimizer: `shampoo`, for LoRA, tells similar prompts apart far sooner. Its rate is about 30 times Adam's.
        gradient_steps: In each update.
        batch_size: Examples in each of those. Each epoch takes all of them once, in a new order. 0: all.
        l2: Adds this times the sum of the squares of the trained weights.
        max_grad_norm: The gradient is scaled down to this norm. 0: never.
    """

    plays = False
    data_use: ClassVar[DataUse] = "needed"
    needs_rewards: ClassVar = False
    data_parallel: ClassVar = True
    compares: ClassVar[bool] = False  # it has a use for the rejected side of a preference pair, even without rewards

    learning_rate: Schedule | None = None
    optimizer: Literal["adam", "shampoo"] = "adam"
    gradient_steps: PositiveInt = 10
    batch_size: NonNegativeInt = 64
    l2: NonNegativeFloat = 0.0
    max_grad_norm: NonNegativeFloat = 0.0

    @abstractmethod
    def read(self, steps: Steps) -> int:
        """Take in the data, and say how many examples it has."""

    @abstractmethod
    def backward(self, examples: Ints) -> dict[str, float]:
        """Add the gradient of their loss. The metrics are averaged over an update."""

    def read_data(self) -> None:
        if self.context.data is not None:
            self._count = self.read(self._usable(self.context.data))
        if self.context.held_out:
            self.read_held_out(self._usable(self.context.held_out))

    def build(self) -> None:
        self.learning_rate = self.learning_rate or default_rate(self.policy, self.optimizer, for_language_model=1e-3)
        self.model = self.build_model(self.trained_policy, self.optimizer)

    @property
    def trained_policy(self) -> Trainable:
        """What `model` scores with."""
        return self.policy

    def read_held_out(self, steps: Steps) -> None:
        self._held_out = demonstrations(self.policy, steps, self.context)

    def learn(self, steps: Steps) -> Metrics:
        rate, first = self.current_rate(), self.updates * self.gradient_steps
        return mean_metrics(self._step(first + index, rate) for index in range(self.gradient_steps))

    def held_out_logprob(self) -> float:
        return self._held_out.total_logprob(self.model) / len(self._held_out.sizes)

    def _usable(self, steps: Steps) -> Steps:
        """A learner that imitates must not imitate what was rejected."""
        imitates = not (self.compares or self.needs_rewards)
        return steps.take(steps.flag("preferred")) if imitates and has_pairs(steps) else steps

    def _step(self, number: int, rate: float) -> dict[str, float]:
        metrics = self.backward(self._batch(number))
        if self.l2:
            penalty = self.l2 * torch.stack([weight.square().sum() for weight in self.policy.weights().values()]).sum()
            penalty.backward()
            metrics["loss"] += total(penalty)
        return metrics | {"grad_norm": self.model.optim_step(rate, self.max_grad_norm)}

    def _batch(self, number: int) -> Ints:
        """A step's minibatch. It depends on the step's number alone, so a resume needs no position in the data."""
        if not 0 < self.batch_size < self._count:
            return np.arange(self._count)
        epoch, start = divmod(number * self.batch_size, self._count)
        batch = _shuffled(self._count, derive(self.context.seed, epoch))[start : start + self.batch_size]
        missing = self.batch_size - len(batch)
        if missing:
            return np.concatenate([batch, _shuffled(self._count, derive(self.context.seed, epoch + 1))[:missing]])
        return batch


@lru_cache(8)
def _shuffled(count: int, seed: int) -> Ints:
    return np.random.default_rng(seed).permutation(count)
