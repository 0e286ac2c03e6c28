"""The step table: one row per decision of one agent."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparring.errors import SparringError
from sparring.tables.table import Ints, Table, first_rows


class Steps(Table):
    """One row per decision of one agent. Only `episode` and `reward` are required.

    `reward` is all that the agent received from this decision up to its next one. Without `group` or
    `agent` there is one of each, and without `turn` the rows are in order of play.
    """

    required = ("episode", "reward")

    def trajectories(self) -> Ints:
        """For each row, the number of its trajectory: one agent's rows in one episode."""
        return self.ids("group", "episode", "agent")

    def turns(self) -> NDArray[Any]:
        return self["turn"] if "turn" in self else np.arange(len(self))

    def flag(self, column: str) -> NDArray[np.bool_]:
        """A true-or-false column, in which an absent value is false."""
        if column not in self:
            return np.zeros(len(self), bool)
        return self.arrow[column].cast(pa.bool_()).fill_null(False).to_numpy()

    def _validate(self) -> None:
        self._check_numbers("reward")
        if "turn" in self:
            self._check_numbers("turn")
            keys = self.ids("group", "episode", "agent", "turn")
            first = first_rows(keys)[keys]
            for row in np.flatnonzero(first != np.arange(len(self))):
                raise SparringError(f"Rows {first[row] + 1} and {row + 1} have the same episode, agent and turn.")

    def _check_numbers(self, column: str) -> None:
        values = self.arrow[column]
        try:
            numbers = values.cast(pa.float64(), safe=False).to_numpy()
        except pa.ArrowException as error:
            raise SparringError(f"The column {column!r} must hold numbers: {error}.") from error
        for row in np.flatnonzero(~np.isfinite(numbers) & ~self.flag("failed")):
            raise SparringError(f"Row {row + 1} has the {column} {values[row].as_py()}; it must be finite.")
        if not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
            self.arrow = self.with_columns({column: numbers}).arrow
