"""A step table as the loss sees it: flat arrays over positions, and a grid of each row's legal actions."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from sparring.core.errors import SparringError, unknown
from sparring.credit import maths
from sparring.credit.tokens import Tokens, token_counts
from sparring.learn.model import MicroBatch, TrainableModel, logprobs
from sparring.policies.base import PolicyInfo, Trainable
from sparring.tables import Steps
from sparring.tables.table import Floats, Ints

_FROM_THE_MODEL = {"entropy", "distribution", "ref_distribution", "legal"}
NOT_COLUMNS = {*_FROM_THE_MODEL, "imitation_share"}  # what a term may need that no source supplies
_PADDING = -1e4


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
        return self._tokens[name] if pa.types.is_list(self.steps.arrow[name].type) else self.steps[name][self.row]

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
        self.reference: Tensor | None = None

    def distribution(self, model: TrainableModel) -> Tensor:
        """[rows, actions] log-probabilities at the model's present weights, without a graph."""
        cells = torch.from_numpy(np.bincount(self._cell, logprobs(model, self._each)))
        return torch.full(self.legal.shape, _PADDING, dtype=cells.dtype).masked_scatter(self.legal, cells)

    def of_taken(self, distribution: Tensor) -> Tensor:
        """[rows] The entry of the action that was taken."""
        return distribution.gather(1, self._taken)[:, 0]

    def backward(self, model: TrainableModel, grad_outputs: Tensor) -> None:
        """Carry a gradient with respect to `distribution` on into the weights."""
        by_position = grad_outputs[self.legal][self._cell]

        def loss_fn(part: MicroBatch) -> tuple[Tensor, dict[str, float]]:
            return (part.logprob * by_position[part.positions].to(part.logprob)).sum(), {}

        model.forward_backward(self._each, loss_fn)
