"""The step table: one row per decision of one agent."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparring.core.errors import SparringError
from sparring.results import Chart, HeatMap
from sparring.tables import cells, io
from sparring.tables.importers import read_log, recognise
from sparring.tables.importers.base import not_finite, warn_of_lookalikes
from sparring.tables.results import Results
from sparring.tables.schema import OF_A_TASK, ROW_NUMBER
from sparring.tables.table import Ints, Table, first_rows, sum_by

_MAPPED = 24  # trajectories in a heat map, and decisions of each


class Steps(Table):
    """One row per decision of one agent. Only `episode` and `reward` are required.

    `reward` is all that the agent received from this decision up to its next one. Without `group` or
    `agent` there is one of each, and without `turn` the rows are in order of play.
    """

    required = ("episode", "reward")

    @classmethod
    def read(cls, path: str | Path, columns: Mapping[str, str] | None = None) -> Self:
        """Read a step table, or another tool's log. `columns` maps our names to the file's."""
        table = read_log(path, columns)
        with io.naming(path):
            steps = cls(recognise(table).steps)
        warn_of_lookalikes(steps.arrow)
        return steps

    def trajectories(self) -> Ints:
        """For each row, the number of its trajectory: one agent's rows in one episode."""
        return self.ids("group", "episode", "agent")

    def turns(self) -> NDArray[Any]:
        return self["turn"] if "turn" in self else np.arange(len(self))

    def flag(self, column: str) -> NDArray[np.bool_]:
        """A true-or-false column, in which an absent value is false."""
        if column not in self:
            return np.zeros(len(self), bool)
        values = self.arrow[column]
        flags = (
            cells.flags(column, values) if cells.is_text(values) or cells.is_nested(values) else values.cast(pa.bool_())
        )
        return flags.fill_null(False).to_numpy()

    def cut_off(self) -> NDArray[np.bool_]:
        """The rows at which an episode was truncated. Where both flags are set, termination wins."""
        return self.flag("truncated") & ~self.flag("terminated")

    def in_failed_episode(self) -> NDArray[np.bool_]:
        """The rows of failed episodes. One failed row makes its whole episode missing data."""
        failed = self.flag("failed")
        if not failed.any():
            return failed
        episode = self.ids("group", "episode")
        return np.bincount(episode, failed)[episode] > 0

    def _charts(self) -> dict[str, Chart]:
        if not len(self):
            return {}
        first = self.take(self.trajectories() < _MAPPED)
        maps = {column: first._by_decision(column) for column in ("advantage", "reward") if column in self}
        return self._returns()._charts() | maps

    def _returns(self) -> Results:
        """A row for each trajectory."""
        trajectory = self.trajectories()
        first = first_rows(trajectory)
        kept = {name: self.arrow[name].take(first) for name in ("group", *OF_A_TASK, "agent", "policy") if name in self}
        own = {
            "episode": self.ids("group", "episode")[first],
            "return": sum_by(trajectory, self["reward"]),
            "outcome": np.where(self.in_failed_episode()[first], "failed", "finished"),
        }
        return Results({"agent": ["all"] * len(first)} | kept | own)

    def _by_decision(self, column: str) -> HeatMap:
        """A column in the first decisions of each trajectory."""
        trajectory, lines = self.trajectories(), {}
        keys = [key for key in ("group", "episode", "agent") if key in self]
        for index in range(trajectory.max() + 1):
            own = self.take(trajectory == index)
            name = ", ".join(str(own[key][0]) for key in keys)
            values = own[column][np.argsort(own.turns(), kind="stable")[:_MAPPED]]
            lines[name] = {str(count): value for count, value in enumerate(values, 1)}
        cut = np.bincount(trajectory).max() > _MAPPED
        return HeatMap(
            title=f"{column.capitalize()} in the first {len(lines)} trajectories",
            x_label="the agent's decision" + (f", up to the {_MAPPED}th" if cut else ""),
            y_label=", ".join(keys),
            legend=column,
            cells=lines,
            centre=0,
        )

    def _validate(self) -> None:
        self._check_numbers("reward")
        if "turn" in self:
            self._check_numbers("turn")
            if not np.diff(np.sort(self.trajectories() * len(self) + self.ids("turn"))).all():
                keys = self.ids("group", "episode", "agent", "turn")
                first = first_rows(keys)[keys]
                row = np.argmax(first != np.arange(len(self)))
                raise SparringError(
                    f"Rows {first[row] + 1} and {row + 1} have the same episode, agent and turn. Delete one, or name "
                    "the column that tells them apart, as in --column group=NAME or --column agent=NAME."
                )

    def _check_numbers(self, column: str) -> None:
        values = self.arrow[column]
        try:
            numbers = values.cast(pa.float64(), safe=False).to_numpy()
        except pa.ArrowException as error:
            raise SparringError(f"The column {column!r} must hold numbers: {error}.") from error
        unfit = ~np.isfinite(numbers) & ~self.in_failed_episode()
        if unfit.any():
            row = int(unfit.argmax())
            raise not_finite(row, column, values[row].as_py())
        if not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
            self.arrow = self.with_columns({column: numbers}).arrow


class BadRow(SparringError):
    """A row, or every row, does not fit the game. Whoever knows the file adds its name."""


def row_error(steps: Steps, row: Any, fault: str) -> BadRow:
    """An error about one row, named by its `row_number` in the file if the table has that column."""
    return BadRow(f"Row {steps[ROW_NUMBER][row] if ROW_NUMBER in steps else row + 1} {fault}")


def require_actions(steps: Steps) -> None:
    if "action" not in steps:
        raise BadRow(
            "There is no column 'action', with each row's action. For a column of your own: --column action=NAME."
        )
