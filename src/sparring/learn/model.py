"""The trainable model: forward and backward passes over micro-batches, and the optimiser's step.

A *position* is a sampled token, or a whole decision where there are no tokens. They are numbered through a step table
in row order.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from typing import TYPE_CHECKING, Literal, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from sparring.credit.tokens import token_counts
from sparring.distributed import ranks
from sparring.distributed.sharding import is_sharded
from sparring.learn.optim import Optimizer
from sparring.policies.base import HasLogits, Trainable
from sparring.tables import Steps
from sparring.tables.table import Floats, Ints, first_rows

if TYPE_CHECKING:
    from sparring.distributed.fsdp import ShardedLM

Extra = Literal["entropy", "logsumexp"] | None  # what is computed at each position beside the log-probability


class MicroBatch(NamedTuple):
    """The model's output for some whole rows of a step table, with an entry for each token, or else each decision.

    Attributes:
        rows: The row that each entry is in. So `steps["advantage"][rows]` lines up with `logprob`.
        positions: Its number among the entries of the whole table, in row order.
        logprob: Of what was sampled, at the present weights. It has a gradient.
        extra: The `entropy` or the `logsumexp`, if one was asked for.
    """

    rows: Ints
    positions: Ints
    logprob: Tensor
    extra: Tensor


LossFn = Callable[[MicroBatch], tuple[Tensor, Mapping[str, float]]]


class Output(NamedTuple):
    """What a pass over a whole table gave. The tensors are [positions], on the CPU and without a graph."""

    logprob: Tensor
    extra: Tensor
    metrics: dict[str, float]  # summed over the micro-batches


class TrainableModel:
    """A policy with its optimiser. Under a launcher every rank makes the same calls, and gets the same answers."""

    def __init__(self, policy: Trainable, optimizer: Optimizer) -> None:
        self.policy, self.optimizer = policy, optimizer

    @torch.no_grad()
    def forward(self, steps: Steps, extra: Extra = None) -> Output:
        """Score every position, without a gradient."""
        return self.forward_backward(steps, lambda batch: (torch.zeros(()), {}), extra)

    def forward_backward(self, steps: Steps, loss_fn: LossFn, extra: Extra = None) -> Output:
        """Add the gradient of the sum of `loss_fn` over the micro-batches to what has accumulated.

        `loss_fn` takes a `MicroBatch`, and returns a loss and a dict of numbers, whose sums are the result's `metrics`.
        The model chooses the micro-batches, so it must weight each position as the whole table requires.
        """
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
        """Apply the accumulated gradient and clear it. Returns its norm before clipping."""
        return self.optimizer.step(learning_rate, max_grad_norm)

    def _micro_batches(self, steps: Steps, extra: Extra) -> Iterator[MicroBatch]:
        row = np.repeat(np.arange(len(steps)), token_counts(steps))  # [positions]
        if extra == "logsumexp":
            for positions, scores in cast(HasLogits, self.policy).soft_values(steps):
                yield MicroBatch(row[positions], positions, *scores)
        else:
            for positions, logprob, entropy in self.policy.score(steps, entropy=extra == "entropy"):
                yield MicroBatch(row[positions], positions, logprob, entropy)


class DataParallelModel(TrainableModel):
    """One rank's copy of a language model. It scores its shard of a table's rows, and the gradients are summed.

    Every rank then takes the same optimiser step, so no weights travel. The sum is `torch.distributed.all_reduce`, as
    `DistributedDataParallel` needs each pass to go through the root module's `forward`, and each rank to end with a
    backward pass. The packed engine calls the layers itself and reuses the graph from sampling, and a shard may be
    empty.
    """

    def forward_backward(self, steps: Steps, loss_fn: LossFn, extra: Extra = None) -> Output:
        with self._summed_gradients() if torch.is_grad_enabled() else nullcontext():
            own = super().forward_backward(steps, loss_fn, extra)
        outputs = ranks.all_gather(own)  # each has 0 at the positions of the other shards
        metrics: Counter[str] = Counter()
        for output in outputs:
            metrics.update(output.metrics)
        logprob, extras = torch.stack([torch.stack([output.logprob, output.extra]) for output in outputs]).sum(0)
        return Output(logprob, extras, dict(metrics))

    def _micro_batches(self, steps: Steps, extra: Extra) -> Iterator[MicroBatch]:
        own = shard(steps, ranks.world_size()) == ranks.rank()  # [rows]
        rows, positions = np.flatnonzero(own), np.flatnonzero(np.repeat(own, token_counts(steps)))
        if own.any():
            for batch in super()._micro_batches(steps.take(own), extra):
                yield batch._replace(rows=rows[batch.rows], positions=positions[batch.positions])

    @contextmanager
    def _summed_gradients(self) -> Iterator[None]:
        weights = {name: x for name, x in self.policy.weights().items() if not is_sharded(x)}  # FSDP sums the others
        if ranks.rank():  # what has accumulated is the same on all ranks, and must count once
            for weight in weights.values():
                weight.grad = None
        yield
        # A weight that has no gradient on any rank must keep none, or Adam would move it.
        reached = set().union(*ranks.all_gather([name for name, x in weights.items() if x.grad is not None]))
        gradients = []
        for name, weight in weights.items():
            if name in reached:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.contiguous()
                gradients.append(weight.grad)
        ranks.all_reduce(gradients)


class ShardedModel(DataParallelModel):
    """One rank's shard of a language model, under FSDP. The ranks make their passes together."""

    def __init__(self, policy: Trainable, optimizer: Optimizer, shards: "ShardedLM") -> None:
        super().__init__(policy, optimizer)
        self._shards = shards

    def forward_backward(self, steps: Steps, loss_fn: LossFn, extra: Extra = None) -> Output:
        def always_with_a_gradient(batch: MicroBatch) -> tuple[Tensor, Mapping[str, float]]:
            """The other ranks need this one in their backward pass."""
            loss, metrics = loss_fn(batch)
            return loss + batch.logprob[:0].sum(), metrics

        return super().forward_backward(steps, always_with_a_gradient, extra)

    def _micro_batches(self, steps: Steps, extra: Extra) -> Iterator[MicroBatch]:
        batches = super()._micro_batches(steps, extra)
        alone = ranks.world_size() == 1  # as the first rank is while it evaluates, with the model gathered
        return batches if alone else self._shards.in_lockstep(batches)


def shard(steps: Steps, count: int) -> Ints:
    """[rows] the rank that scores each: runs of the sorted sequences, with about as many tokens to compute in each.

    Rows with a common prefix are neighbours in that order, so prefix sharing still saves most of what it would.
    """
    from sparring.policies.lm.engines.prefix_tree import common_length

    if not len(steps):
        return np.zeros(0, np.int64)
    case = steps.ids("prompt_tokens", "tokens")
    distinct = steps.arrow.select(["prompt_tokens", "tokens"]).take(first_rows(case)).to_pylist()
    sequences = [row["prompt_tokens"] + row["tokens"] for row in distinct]
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    # The first is set against the last: what all have in common, every rank computes.
    neighbours = pairwise(sequences[index] for index in order[-1:] + order)
    costs = np.array([1 + len(own) - common_length(before, own) for before, own in neighbours])
    owners = np.empty(len(order), np.int64)
    owners[order] = (np.cumsum(costs) - costs / 2) * count // costs.sum()
    return owners[case]


def logprobs(model: TrainableModel, steps: Steps) -> Floats:
    """[positions] log-probabilities at the present weights."""
    return model.forward(steps).logprob.double().numpy()


def nll_backward(model: TrainableModel, steps: Steps, divisor: int) -> float:
    """Add the gradient of the actions' negative log-likelihood, over `divisor`. Returns that loss."""

    def nll(batch: MicroBatch) -> tuple[Tensor, dict[str, float]]:
        loss = -batch.logprob.sum() / divisor
        return loss, {"loss": loss.item()}

    return model.forward_backward(steps, nll).metrics["loss"]


def backpropagate(model: TrainableModel, steps: Steps, grad_outputs: Tensor, extra: Extra = None) -> None:
    """Carry a gradient with respect to the output of `forward` on into the weights, for a loss across micro-batches.

    `grad_outputs` is [positions] for the log-probabilities, or [2, positions] for those and the `extra`.
    """

    def surrogate(batch: MicroBatch) -> tuple[Tensor, dict[str, float]]:
        outputs = torch.stack([batch.logprob, batch.extra]) if extra else batch.logprob
        return (outputs * grad_outputs[..., batch.positions].to(outputs)).sum(), {}

    model.forward_backward(steps, surrogate, extra)
