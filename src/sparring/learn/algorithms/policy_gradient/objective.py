"""The objective of one update: a policy loss and a list of further terms, as one gradient over a batch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from sparring.core.errors import SparringError, cause_of, unknown
from sparring.credit import maths
from sparring.credit.importance import Importance
from sparring.credit.tokens import Tokens, token_counts
from sparring.learn.losses import Loss, Positions, Term
from sparring.learn.losses.base import Aggregate
from sparring.learn.model import MicroBatch, TrainableModel, backpropagate, logprobs
from sparring.learn.schedule import Schedule
from sparring.policies.base import PolicyInfo, Trainable
from sparring.tables import Steps
from sparring.tables.table import Floats, Ints, combine, first_rows, sum_by

DISTRIBUTIONS = {"distribution", "ref_distribution", "old_distribution", "action_advantages"}
_FROM_THE_MODEL = {*DISTRIBUTIONS, "entropy", "legal"}
NOT_COLUMNS = {*_FROM_THE_MODEL, "imitation_share"}  # what a term may need that no source supplies
_PADDING = -1e4
# All that a policy may tell states apart by: a network reads features, and a chat's prompt holds its earlier turns.
_STATE = ("game", "agent", "observation", "legal", "features", "prompt_tokens")


def merged_by_state(steps: Steps, aggregate: Aggregate) -> Steps:
    """One row for each action taken in each state, with the mean advantage. A state's rows are numbered as one episode.

    A row's weight is its share of the state, or under `state-weighted-mean` of the batch.
    """
    weight, case = _row_weights(steps), steps.ids(*_STATE, "action")
    first, total = first_rows(case), sum_by(case, weight)
    state = steps.ids(*_STATE)[first]
    whole = maths.total(total, 0 * state if aggregate == "state-weighted-mean" else state)
    columns = {
        "episode": state,
        "advantage": maths.ratio(sum_by(case, weight * steps["advantage"]), total),
        "loss_weight": maths.ratio(total, whole),
    }
    return steps.take(first).without("group", "token_advantages").with_columns(columns)


def _row_weights(steps: Steps) -> Floats:
    return steps["loss_weight"] if "loss_weight" in steps else np.ones(len(steps))


class Batch:
    """Arrays with an entry for each position: a token, or a whole decision where there are no tokens.

    Attributes:
        row, sequence: The row, and the agent's episode, that each position is in.
        sampled: Its log-probability when it was sampled.
        counted: Whether it is in the loss at all.
    """

    def __init__(self, steps: Steps) -> None:
        self._tokens = tokens = Tokens(steps, "token_logprobs")
        self.steps, self.row = steps, tokens.row
        self.sequence = steps.trajectories()[self.row]
        self.sampled = tokens["token_logprobs"] if "token_logprobs" in steps else steps["logprob"]
        self.advantage = tokens["token_advantages"] if "token_advantages" in steps else steps["advantage"][self.row]
        self.counted = tokens["token_mask"].astype(bool) if "token_mask" in steps else np.ones(len(self.row), bool)

    def spread(self, values: np.ndarray) -> Floats:
        """Values for the counted positions, with 0 for the others."""
        whole = np.zeros(len(self.counted))
        whole[self.counted] = values
        return whole

    def columns(self, names: Collection[str], weight: Floats) -> dict[str, Floats]:
        """What loss terms need from the table, by position. `weight` is each position's in the loss."""
        return {name: self._column(name, weight) for name in names if name not in _FROM_THE_MODEL}

    def blocks(self) -> Ints:
        """[positions] The block that each is in: its row, or a part of it if the estimator has cut it up."""
        return combine(self.row, self._tokens["token_blocks"]) if "token_blocks" in self.steps else self.row

    def first_counted(self) -> Ints:
        """The first counted position of each row that has one. It stands for the row's whole decision."""
        counted = np.flatnonzero(self.counted)
        return counted[np.unique(self.row[counted], return_index=True)[1]]

    def product_by_row(self, values: Floats) -> Floats:
        """[positions] The product over the counted positions of the row that each is in."""
        products = np.ones(len(self.steps))
        np.multiply.at(products, self.row[self.counted], values[self.counted])
        return products[self.row]

    def _column(self, name: str, weight: Floats) -> Floats:
        if name == "ref_logprob":
            return self._tokens["ref_token_logprobs"]
        if name == "imitation_share":
            return np.divide(self._share_of_successes(), weight, out=np.zeros(len(weight)), where=weight != 0)
        if name not in self.steps:
            raise unknown("column in a loss term's needs:", name, [*self.steps.arrow.column_names, *_FROM_THE_MODEL])
        values = self._tokens[name] if pa.types.is_list(self.steps.arrow[name].type) else self.steps[name][self.row]
        if values.dtype.kind not in "biuf":
            raise SparringError(f"A loss term needs the column {name!r}, which does not hold numbers.")
        return values

    def _share_of_successes(self) -> Floats:
        """Equal shares for the valid actions of episodes with a return above 0."""
        won = (maths.total(self.steps["reward"], self.steps.trajectories()) > 0) & ~self.steps.flag("invalid")
        won = self.counted & won[self.row]
        return won / max(won.sum(), 1)


class ActionGrid:
    """Each counted row's legal actions, scored as if they had been taken. So any trainable policy has a distribution.

    Attributes:
        legal: [rows, actions] False in the padding.
        reference: The reference's distribution, if it was set.
        old: The distribution before the update's first step, once that has been taken.
    """

    def __init__(self, batch: Batch, policy: Trainable) -> None:
        steps = batch.steps.take(batch.row[batch.first_counted()])
        counts = token_counts(steps, "legal")
        if "legal" not in steps or not counts.all():
            raise SparringError(
                "A loss term needs the distribution over the legal actions, and this game does not list them."
            )
        row = np.repeat(np.arange(len(steps)), counts)
        actions = pc.list_flatten(steps.arrow["legal"])
        self._each = steps.take(row).with_columns({"action": actions})
        if encode := PolicyInfo(policy).encode_actions:
            self._each = encode(self._each)
        self._cell = np.repeat(np.arange(len(row)), token_counts(self._each))  # [positions of `_each`]
        self.legal = torch.from_numpy(np.arange(counts.max()) < counts[:, None])
        taken = torch.from_numpy(self._each["action"] == steps["action"][row])
        self._taken = self.legal.masked_scatter(self.legal, taken).int().argmax(1, keepdim=True)
        self._steps = steps
        self.reference: Tensor | None = None
        self.old: Tensor | None = None

    @cached_property
    def advantages(self) -> Tensor:
        """[rows, actions] The mean advantage of each action in the row's state, or 0 if no row there took it."""
        steps, width = self._steps, self.legal.shape[1]
        state, weight = steps.ids(*_STATE), _row_weights(steps)
        cell, size = state * width + self._taken[:, 0].numpy(), (state.max() + 1) * width
        means = maths.ratio(sum_by(cell, weight * steps["advantage"], size), sum_by(cell, weight, size))
        return torch.from_numpy(means.reshape(-1, width)[state])

    def distribution(self, model: TrainableModel) -> Tensor:
        """[rows, actions] log-probabilities at the model's present weights, without a graph."""
        cells = torch.from_numpy(np.bincount(self._cell, logprobs(model, self._each)))
        return torch.full(self.legal.shape, _PADDING, dtype=cells.dtype).masked_scatter(self.legal, cells)

    def of_taken(self, distribution: Tensor) -> Tensor:
        """[rows] The entry of the action that was taken."""
        return distribution.gather(1, self._taken)[:, 0]

    def backward(self, model: TrainableModel, grad_outputs: Tensor) -> None:
        """Carry a gradient with respect to `distribution` on into the weights."""
        backpropagate(model, self._each, grad_outputs[self.legal][self._cell])


class Weighted(NamedTuple):
    """A term, with its coefficient in this update."""

    term: Loss | Term
    coef: float


class Objective:
    """Fixes all that depends on the whole batch, so that any split into micro-batches gives the same gradient.

    A position has three log-probabilities. `batch.sampled` is the sampler's. The *present* one is the trainer's, at
    the weights that are about to take a step. The *old* one is what a ratio is taken against:

        on-policy           the trainer's before its first step, so that clipping never acts on mere rounding
        with `importance`   the same, and a weight makes up the gap from there to the sampler's
        otherwise           the sampler's

    Args:
        on_policy: The trainer's own engine sampled the batch, from the present weights.
        grid: Every legal action of every row, if a term needs a distribution.
        current: A schedule's value in this update.
    """

    def __init__(
        self,
        model: TrainableModel,
        batch: Batch,
        loss: Loss,
        terms: Sequence[Weighted],
        *,
        importance: Importance | None,
        on_policy: bool,
        grid: ActionGrid | None = None,
        current: Callable[[Schedule], float] = lambda schedule: schedule.start,
    ) -> None:
        self._model, self._batch, self._loss, self._grid, self._current = model, batch, loss, grid, current
        terms = [Weighted(loss, 1.0), *terms]
        self._decision_terms = [each for each in terms if DISTRIBUTIONS & set(each.term.needs)]
        self._token_terms = [each for each in terms if not DISTRIBUTIONS & set(each.term.needs)]
        self._needs_entropy = any("entropy" in each.term.needs for each in self._token_terms)
        sequence = batch.sequence[batch.counted]
        self._weight = (
            batch.spread(loss.weights(sequence, batch.blocks()[batch.counted])) * _row_weights(batch.steps)[batch.row]
        )
        self._columns = batch.columns({name for each in terms for name in each.term.needs}, self._weight)
        self._present_logprobs: Floats | None = None  # until a pass has computed them
        self._old_logprobs: Floats | None = None  # on-policy, until the first pass
        self._correction: Floats = np.ones(len(batch.row))
        self._metrics: dict[str, float] = {}
        if importance:
            self._old_logprobs = self._logprobs()
            gap = (self._old_logprobs - batch.sampled)[batch.counted]
            weights = importance(gap, sequence)
            self._correction = batch.spread(weights)
            self._metrics = {
                "importance_weight": float(weights.mean()),
                "importance_clip_fraction": float(importance.clips(gap, sequence).mean()),
            }
        elif not on_policy or loss.corrects_sampler:
            self._old_logprobs = batch.sampled

    def backward(self) -> dict[str, float]:
        """Accumulate the gradient, and return what was measured on the way. An optimiser step must follow."""
        loss_fn = partial(self._token_loss, self._shared_log_ratio())
        output = self._model.forward_backward(self._batch.steps, loss_fn, "entropy" if self._needs_entropy else None)
        self._present_logprobs = output.logprob.double().numpy()
        if self._old_logprobs is None:
            self._old_logprobs = self._present_logprobs
        metrics = output.metrics
        if self._grid:
            by_decision = self._decision_backward(self._grid, self._old_logprobs)
            metrics |= by_decision | {"loss": metrics["loss"] + by_decision["loss"]}
        self._present_logprobs = None
        gap = (output.logprob - output.logprob.new_tensor(self._batch.sampled)).expm1().abs().max().item()
        return metrics | self._metrics | {"ratio_gap": gap}

    def _token_loss(self, shared_log_ratio: Floats | None, part: MicroBatch) -> tuple[Tensor, dict[str, float]]:
        def here(values: np.ndarray) -> Tensor:
            return part.logprob.new_tensor(values[part.positions])

        columns = {name: here(values) for name, values in self._columns.items()}
        positions = Positions(
            logprob=part.logprob,
            old_logprob=part.logprob.detach() if self._old_logprobs is None else here(self._old_logprobs),
            advantage=here(self._batch.advantage),
            shared_log_ratio=None if shared_log_ratio is None else here(shared_log_ratio),
            entropy=part.extra if self._needs_entropy else None,
            ref_logprob=columns.get("ref_logprob"),
            columns=columns,
            current=self._current,
        )
        return self._total(self._token_terms, positions, here, self._correction, int(self._batch.counted.sum()))

    def _decision_backward(self, grid: ActionGrid, old: Floats) -> dict[str, float]:
        """A row's actions may span micro-batches. So one pass finds their scores, and another their gradient."""
        batch, distribution = self._batch, grid.distribution(self._model).requires_grad_()
        first = batch.first_counted()
        rows = batch.row[first]
        grid.old = distribution.detach() if grid.old is None else grid.old
        needs_advantages = any("action_advantages" in each.term.needs for each in self._decision_terms)

        def here(values: np.ndarray) -> Tensor:
            return torch.tensor(values[first])

        columns = {name: here(values) for name, values in self._columns.items()}
        positions = Positions(
            logprob=grid.of_taken(distribution),
            old_logprob=torch.tensor(np.bincount(batch.row, old)[rows]),
            advantage=here(batch.advantage),
            entropy=-(distribution.exp() * distribution).sum(-1),
            ref_logprob=torch.tensor(batch.steps["ref_logprob"][rows]) if "ref_logprob" in columns else None,
            distribution=distribution,
            ref_distribution=grid.reference,
            old_distribution=grid.old,
            action_advantages=grid.advantages if needs_advantages else None,
            legal=grid.legal,
            columns=columns,
            current=self._current,
        )
        correction = batch.product_by_row(self._correction)
        loss, metrics = self._total(self._decision_terms, positions, here, correction, len(rows))
        if loss.requires_grad:
            grid.backward(self._model, *torch.autograd.grad(loss, distribution))
        return metrics

    def _total(
        self,
        terms: Sequence[Weighted],
        positions: Positions,
        here: Callable[[np.ndarray], Tensor],
        correction: Floats,
        count: int,
    ) -> tuple[Tensor, dict[str, float]]:
        """The weighted sum of these terms, and their share of the metrics' means over `count` positions.

        `here` picks the entries for `positions` from an array over the whole batch.
        """
        total, logged = torch.zeros_like(positions.logprob), dict[str, Tensor]()
        for term, coef in terms:
            values, measured = _checked(term, positions)
            total = total + values * (here(correction) if term is self._loss else coef)
            logged |= measured
        loss, counted = (here(self._weight) * total).sum(), here(self._batch.counted)
        means = {name: (values * counted).sum().item() / count for name, values in logged.items()}
        return loss, {"loss": loss.item(), **means}

    def _shared_log_ratio(self) -> Floats | None:
        """A turn or an episode may span micro-batches, so a ratio that it shares takes a forward pass of its own."""
        if not self._loss.shares_ratio:
            return None
        batch, counted = self._batch, self._batch.counted
        old = self._old_logprobs
        gap = np.zeros(counted.sum()) if old is None else (self._logprobs() - old)[counted]
        return batch.spread(self._loss.shared_log_ratio(gap, batch.row[counted], batch.sequence[counted]))

    def _logprobs(self) -> Floats:
        if self._present_logprobs is None:
            self._present_logprobs = logprobs(self._model, self._batch.steps)
        return self._present_logprobs


def _checked(term: Loss | Term, positions: Positions) -> tuple[Tensor, Mapping[str, Tensor]]:
    """A mean or a column in place of [positions] would broadcast, and scale the gradient unseen."""
    shape = positions.logprob.shape
    try:
        result = term(positions)
    except (AttributeError, TypeError, KeyError) as error:
        if "NoneType" not in str(error) and not isinstance(error, KeyError):
            raise
        raise SparringError(
            f"{type(term).__name__} stopped with {cause_of(error).rstrip('.')}. `positions` has a column, `entropy`, "
            f"`ref_logprob` or a distribution only if it is named in the class's `needs`, which is {term.needs}."
        ) from error
    match result:
        case (Tensor() as values, Mapping() as logged):
            odd = [np.shape(each) for each in logged.values() if np.shape(each) not in (shape, ())]
            if values.shape == shape and not odd:
                _check_gradient(term, values, positions)
                return values, logged
            found = f"It returned the shape {tuple(odd[0] if odd else values.shape)} for {shape[0]} positions."
        case _:
            found = f"It returned a {type(result).__name__}. With nothing to log, write `return values, {{}}`."
    raise SparringError(
        f"{type(term).__name__} must return a tensor with one value for each position, as `positions.logprob` has, "
        f"and a dict of such tensors to log. {found}"
    )


def _check_gradient(term: Loss | Term, values: Tensor, positions: Positions) -> None:
    """A detached term would show in the logged loss, and train nothing."""
    if positions.logprob.requires_grad and not values.requires_grad and values.any():
        raise SparringError(
            f"{type(term).__name__} returned values without a gradient, so it would change nothing. Compute them from "
            "`logprob`, `entropy` or `distribution`, without `detach` or NumPy. A term that only logs returns zeros."
        )
