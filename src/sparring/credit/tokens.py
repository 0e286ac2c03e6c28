"""List columns as flat arrays, with one position for each token."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparring.core.errors import SparringError
from sparring.credit.chain import Chain
from sparring.tables import Floats, Ints, Steps


class Tokens:
    """The entries of one list column, row after row.

    Attributes:
        counts: [rows] How many each row has.
        row: [tokens] The row that each is in.
    """

    def __init__(self, steps: Steps, column: str) -> None:
        self._steps, self._column = steps, column
        self.counts = token_counts(steps, column)
        self.row = np.repeat(np.arange(len(steps)), self.counts)

    def __getitem__(self, column: str) -> NDArray[Any]:
        """The entries of this or another list column. A null one is NaN."""
        differs = token_counts(self._steps, column) != self.counts
        if differs.any():
            episode = self._steps["episode"][differs.argmax()]
            raise SparringError(f"In episode {episode}, a row's {column} and {self._column} differ in length.")
        entries = pc.list_flatten(self._steps.arrow[column])
        return (entries.cast(pa.float64()) if pa.types.is_null(entries.type) else entries).to_numpy()

    @cached_property
    def chain(self) -> Chain:
        """Each trajectory's tokens, from turn to turn."""
        rows = Chain.of(self._steps)
        ends, counts = np.cumsum(self.counts)[rows.order], self.counts[rows.order]
        return Chain(rows.trajectory[self.row], np.arange(len(self.row)) + np.repeat(ends - np.cumsum(counts), counts))

    def lists(self, values: NDArray[Any]) -> pa.Array:
        return as_lists(values, self.counts)

    def columns(self, advantages: Floats) -> dict[str, Any]:
        """The result of a token-level estimator. A row's `advantage` is the mean over its tokens."""
        means = np.bincount(self.row, advantages, len(self.counts)) / np.maximum(self.counts, 1)
        return {"advantage": means, "token_advantages": self.lists(advantages)}


def token_counts(steps: Steps, column: str = "tokens") -> Ints:
    """The length of each row's list; 1 in a table without that column, where a position is a whole decision."""
    if column not in steps:
        return np.ones(len(steps), np.int64)
    try:
        return pc.list_value_length(steps.arrow[column]).fill_null(0).to_numpy().astype(np.int64)
    except pa.ArrowException as error:
        raise SparringError(f"The column {column!r} must hold a list in each row.") from error


def masked(steps: Steps, advantage: Floats) -> dict[str, Any]:
    """The result of an estimator that filters: a row whose advantage is 0 is not in the loss, nor in its divisor."""
    counts = token_counts(steps)
    return {"advantage": advantage, "token_mask": as_lists(np.repeat(advantage != 0, counts), counts)}


def as_lists(values: NDArray[Any], counts: Ints) -> pa.Array:
    """A list column, in which NaN becomes null."""
    offsets = np.concatenate([[0], np.cumsum(counts)]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, pa.array(values, from_pandas=True))
