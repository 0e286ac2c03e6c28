from collections.abc import Sequence, Set
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor

from sparring.core.errors import SparringError
from sparring.credit.tokens import token_counts
from sparring.games import Game
from sparring.learn.algorithms.base import configurable
from sparring.learn.algorithms.common.demonstrations import teacher_forced
from sparring.learn.algorithms.common.minibatch_learner import MinibatchLearner
from sparring.learn.algorithms.common.preferences import accuracy, preference_loss, sides
from sparring.learn.model import backpropagate
from sparring.learn.schedule import default_rate
from sparring.policies.base import HasLogits
from sparring.tables import Steps
from sparring.tables.table import Ints


class Pairs:
    """Preference pairs as rows that a policy can score. Pair k has the sides 2k, which was chosen, and 2k + 1."""

    def __init__(self, steps: Steps, side: Ints) -> None:
        """`side` is that of each row."""
        order = np.argsort(side, kind="stable")
        self.count, self._steps = int(side.max()) // 2 + 1, steps.take(order)
        self._starts = np.searchsorted(side[order], np.arange(2 * self.count + 1))

    @classmethod
    def logged(cls, policy: HasLogits, steps: Steps, games: Sequence[Game]) -> Self:
        side, own = sides(steps), teacher_forced(policy, steps, games)
        own = own.take(~own.flag("blank"))
        return cls(own, side[own["episode"]])

    def take(self, pairs: Ints) -> tuple[Steps, Ints]:
        """Their rows, and the side of each position, with the pairs numbered as they are given."""
        taken = [2 * pair + rejected for pair in pairs.tolist() for rejected in (0, 1)]
        rows = [np.arange(self._starts[side], self._starts[side + 1]) for side in taken]
        steps = self._steps.take(np.concatenate(rows))
        return steps, np.repeat(np.repeat(np.arange(len(taken)), [*map(len, rows)]), token_counts(steps))


@configurable
class DPO(MinibatchLearner):
    """Direct preference optimisation: learns from pairs of a chosen and a rejected reply, with no reward model.

        margin = beta * ((logprob - ref_logprob)(chosen) - (logprob - ref_logprob)(rejected))
        loss = mean over pairs of -log sigmoid(margin) + imitation_coef * mean over the chosen tokens of -logprob

    A side's logprob is the sum over the tokens of its replies. The reference is the policy that training started from.
    An example is one pair.

    Paper: arXiv:2305.18290.
    Follows: TRL's code, whose loss `sft` is the second term.

    Attributes:
        learning_rate: A number, or a schedule. By default 0.05 for a table, and 1e-4 for a language model.
        beta: The weight of the KL divergence from the reference, in units of the reward that the pairs imply.
        imitation_coef: Keeps the chosen replies likely, where the first term only widens their lead.
    """

    compares: ClassVar = True

    batch_size: NonNegativeInt = 16
    max_grad_norm: NonNegativeFloat = 1.0
    beta: PositiveFloat = 0.1
    imitation_coef: NonNegativeFloat = 0.0

    @property
    def needs(self) -> Set[str]:
        return {"ref_logprob"}

    def read(self, steps: Steps) -> int:
        if not isinstance(self.policy, HasLogits):
            raise SparringError(f"The learner {self.name} trains a language model or a trainable-table.")
        self._pairs = Pairs.logged(self.policy, steps, self.context.games)
        return self._pairs.count

    def read_held_out(self, steps: Steps) -> None:
        pairs = Pairs.logged(self.policy, steps, self.context.games)
        self._held_out_pairs = pairs.take(np.arange(pairs.count))

    def build(self) -> None:
        self.learning_rate = self.learning_rate or default_rate(self.policy, self.optimizer, for_language_model=1e-4)
        super().build()

    def backward(self, examples: Ints) -> dict[str, float]:
        """A pair may span micro-batches. So one pass finds the scores, and another backpropagates their gradient."""
        steps, side = self._pairs.take(examples)
        reference, logprob = self._reference(steps), self._logprobs(steps).requires_grad_()
        rewards = self._rewards(logprob - reference, side, len(examples))
        loss = preference_loss(*rewards.T)
        if self.imitation_coef:
            chosen = torch.from_numpy((side % 2 == 0) & self.policy.open_positions(steps))
            loss = loss - self.imitation_coef * (logprob * chosen).sum() / chosen.sum().clamp(min=1)
        (grad_outputs,) = torch.autograd.grad(loss, logprob)
        backpropagate(self.model, steps, grad_outputs)
        return {"loss": loss.item(), **_summary(rewards.detach())}

    def held_out_metrics(self) -> dict[str, float]:
        """The likelihood is that of the held-out preferences, so it starts at log 0.5."""
        steps, side = self._held_out_pairs
        rewards = self._rewards(self._logprobs(steps) - self._held_out_reference, side, int(side.max()) // 2 + 1)
        metrics = {"logprob": -preference_loss(*rewards.T).item(), **_summary(rewards)}
        return {f"held_out_{name}": value for name, value in metrics.items()}

    @cached_property
    def _held_out_reference(self) -> Tensor:
        return self._reference(self._held_out_pairs[0])

    def _rewards(self, log_ratio: Tensor, side: Ints, pairs: int) -> Tensor:
        """[pairs, 2]: the reward that the policy implies for the chosen side, and for the rejected one."""
        return self.beta * log_ratio.new_zeros(2 * pairs).index_add(0, torch.from_numpy(side), log_ratio).view(-1, 2)

    def _logprobs(self, steps: Steps) -> Tensor:
        return self.model.forward(steps).logprob.double()

    def _reference(self, steps: Steps) -> Tensor:
        assert self.context.weights
        with self.context.weights.scoring_as_reference():
            return self._logprobs(steps)


def _summary(rewards: Tensor) -> dict[str, float]:
    chosen, rejected = rewards.T
    margin = (chosen - rejected).mean().item()
    return {"accuracy": accuracy(chosen, rejected), "margin": margin, "chosen_reward": chosen.mean().item()}
