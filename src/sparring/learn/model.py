"""The trainable model: forward and backward passes over micro-batches, and the optimiser's step.

A *position* is a sampled token, or a whole decision where there are no tokens. They are numbered through a step table
in row order.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from sparring.credit.tokens import token_counts
from sparring.learn.optim import Optimizer
from sparring.policies.base import HasLogits, Trainable
from sparring.tables import Steps
from sparring.tables.table import Floats, Ints

Extra = Literal["entropy", "logsumexp"] | None  # what is computed at each position beside the log-probability


class MicroBatch(NamedTuple):
    """The model's output at the positions of some whole rows."""

    positions: Ints
    logprob: Tensor
    extra: Tensor


LossFn = Callable[[MicroBatch], tuple[Tensor, Mapping[str, float]]]


class Output(NamedTuple):
    """What a pass over a whole table gave. The tensors are [positions], on the CPU and without a graph."""

    logprob: Tensor
    extra: Tensor
    metrics: dict[str, float]  # summed over the micro-batches


class TrainableModel(Protocol):
    """What a learner trains. In a data-parallel run every rank makes the same calls, and gets the same answers."""

    def forward(self, steps: Steps, extra: Extra = None) -> Output:
        """Score every position, without a gradient."""

    def forward_backward(self, steps: Steps, loss_fn: LossFn, extra: Extra = None) -> Output:
        """Add the gradient of the sum of `loss_fn` over the micro-batches to what has accumulated.

        The model chooses the micro-batches, so `loss_fn` must weight each position as the whole table requires.
        """

    def optim_step(self, learning_rate: float, max_grad_norm: float) -> float:
        """Apply the accumulated gradient and clear it. Returns its norm before clipping."""


class LocalModel:
    """A policy that is trained in this process alone."""

    def __init__(self, policy: Trainable, optimizer: Optimizer) -> None:
        self.policy, self.optimizer = policy, optimizer

    @torch.no_grad()
    def forward(self, steps: Steps, extra: Extra = None) -> Output:
        return self.forward_backward(steps, lambda batch: (torch.zeros(()), {}), extra)

    def forward_backward(self, steps: Steps, loss_fn: LossFn, extra: Extra = None) -> Output:
        metrics: dict[str, float] = defaultdict(float)
        scores = torch.zeros(2, int(token_counts(steps).sum()))
        for batch in self._micro_batches(steps, extra):
            loss, measured = loss_fn(batch)
            if loss.requires_grad:  # it does not where every action was forced
                loss.backward()
            for name, value in measured.items():
                metrics[name] += value
            scores = scores.to(batch.logprob.dtype)
            scores[:, batch.positions] = torch.stack([batch.logprob.detach(), batch.extra.detach()]).cpu()
        return Output(scores[0], scores[1], dict(metrics))

    def optim_step(self, learning_rate: float, max_grad_norm: float) -> float:
        return self.optimizer.step(learning_rate, max_grad_norm)

    def _micro_batches(self, steps: Steps, extra: Extra) -> Iterator[MicroBatch]:
        if extra == "logsumexp":
            for positions, scores in cast(HasLogits, self.policy).soft_values(steps):
                yield MicroBatch(positions, *scores)
        else:
            yield from map(MicroBatch._make, self.policy.score(steps, entropy=extra == "entropy"))


def trainable_model(policy: Trainable, optimizer: Optimizer) -> TrainableModel:
    return LocalModel(policy, optimizer)


def logprobs(model: TrainableModel, steps: Steps) -> Floats:
    """[positions] log-probabilities at the present weights."""
    return model.forward(steps).logprob.double().numpy()
