"""Soft Q-learning on tokens: a policy's logits are Q-values, and their logsumexp is the value of a state."""

from abc import abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor

from sparring.core.errors import SparringError
from sparring.credit.estimator import Fraction
from sparring.credit.tokens import token_counts
from sparring.learn.algorithms.base import configurable
from sparring.learn.algorithms.common.demonstrations import teacher_forced
from sparring.learn.algorithms.common.minibatch_learner import MinibatchLearner
from sparring.learn.model import backpropagate
from sparring.learn.optim import check_values
from sparring.policies.base import HasLogits
from sparring.tables import Steps
from sparring.tables.table import Ints, sum_by


class TokenPath(NamedTuple):
    """The positions at which the policy has a say, along whole trajectories. Only here is bootstrapping decided.

    Attributes:
        place: Where each is among those of all the data.
        trained: Its token is to be learnt from. Any other position only lends its value to the one before.
        known: It is `trained`, and the data says what came of it.
        reward: All that came before the next position.
        discount: What the next position's value is multiplied by. 0 after termination, and where it is not known.
    """

    place: Tensor
    trained: Tensor
    known: Tensor
    reward: Tensor
    discount: Tensor

    @classmethod
    def of(cls, steps: Steps, row: Ints, counts: np.ndarray, gamma: float) -> "TokenPath":
        """`row` has each position's row in `steps`, and `counts` says which rows are to be learnt from."""
        episode = steps["episode"]
        goes_on = np.diff(episode[row], append=-1) == 0
        ended = sum_by(episode, steps.flag("terminated") & counts)[episode[row]] > 0
        latest = np.searchsorted(row, np.arange(len(steps)), "right") - 1  # a forced action's reward goes back
        paid = counts & (latest >= 0) & (episode[row[latest]] == episode)
        trained = counts[row]
        return cls(
            place=torch.arange(len(row)),
            trained=torch.from_numpy(trained),
            known=torch.from_numpy(trained & (goes_on | ended)),
            reward=torch.from_numpy(sum_by(latest[paid], steps["reward"][paid], len(row))),
            discount=torch.from_numpy(np.where(trained & goes_on, float(gamma), 0.0)),
        )

    def following(self, values: Tensor) -> Tensor:
        """The discounted value at the next position."""
        return self.discount * values.roll(-1)


@configurable
class SoftQ(MinibatchLearner):
    """Base class of the soft Q-learners. A subclass says what its `loss` is.

    An example is one agent's whole episode.

    Attributes:
        gamma: The discount for each token at which the policy has a say.
        max_value: A run whose values pass this has diverged, and stops.
    """

    left_out: ClassVar[str]  # the flag of the rows that are not learnt from

    batch_size: NonNegativeInt = 16
    gamma: Fraction = 1.0
    max_value: PositiveFloat = 1e6

    @abstractmethod
    def loss(self, path: TokenPath, logprob: Tensor, value: Tensor) -> dict[str, Tensor]:
        """Metrics, of which one is the `loss`."""

    def read(self, steps: Steps) -> int:
        if not isinstance(self.policy, HasLogits):
            raise SparringError(f"The learner {self.name} trains a language model or a trainable-table.")
        self._steps = own = teacher_forced(self.policy, steps, self.context.games)
        self._open = self.policy.open_positions(own)
        owner = np.repeat(np.arange(len(own)), token_counts(own))  # each position's row
        row, counts, episode = owner[self._open], ~own.flag(self.left_out), own["episode"]
        count = int(episode[-1]) + 1
        if not counts[row].any():
            raise SparringError("Every action in the data is invalid or forced. There is nothing to learn from.")
        self.path = TokenPath.of(own, row, counts, self.gamma)
        # Where each trajectory starts among the rows, all positions and the open ones.
        self._starts = [np.searchsorted(x, np.arange(count + 1)) for x in (episode, episode[owner], episode[row])]
        return count

    def backward(self, examples: Ints) -> dict[str, float]:
        """A residual spans micro-batches. So one pass finds the scores, and another backpropagates their gradient."""
        steps, is_open, places = self._taken(examples)
        scores = self._scores(steps).requires_grad_()
        logprob, value = scores[:, torch.from_numpy(is_open)]
        check_values(value, self.max_value)
        metrics = self.loss(TokenPath(*(column[places] for column in self.path)), logprob, value)
        (grad_outputs,) = torch.autograd.grad(metrics["loss"], scores)
        backpropagate(self.model, steps, grad_outputs, "logsumexp")
        return {name: x.item() for name, x in metrics.items()}

    def all_scores(self) -> Tensor:
        """[2, places]: the log-probability and the value along all the data."""
        return self._scores(self._steps)[:, torch.from_numpy(self._open)]

    def _taken(self, trajectories: Ints) -> tuple[Steps, np.ndarray, Ints]:
        """Their rows, which of their positions are open, and the places of those."""
        rows, positions, places = (
            np.concatenate([np.arange(starts[i], starts[i + 1]) for i in trajectories]) for starts in self._starts
        )
        return self._steps.take(rows), self._open[positions], places

    def _scores(self, steps: Steps) -> Tensor:
        output = self.model.forward(steps, "logsumexp")
        return torch.stack([output.logprob, output.extra]).double()


def mean_over(values: Tensor, counted: Tensor) -> Tensor:
    """0 where nothing is counted."""
    return (values * counted).sum() / counted.sum().clamp(min=1)
