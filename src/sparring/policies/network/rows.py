"""From a step table to tensors. Whatever does not fit the game is refused, and its row is named."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparring.core.errors import SparringError, listed
from sparring.games.base import Box
from sparring.games.layout import Layout
from sparring.tables import Steps
from sparring.tables.steps import require_actions, row_error
from sparring.tables.table import Ints

_SLACK = 1e-4  # a share of the box, for actions that were rounded when they were saved


class Rows:
    """Each tensor has the table's rows on its first axis."""

    def __init__(self, steps: Steps, layout: Layout) -> None:
        self.steps, self.layout = steps, layout

    @cached_property
    def seat(self) -> Tensor:
        agents = self.layout.agents
        if "agent" not in self.steps:
            if len(agents) > 1:
                raise SparringError(f"There is no column 'agent', and the game has {listed(agents)}. Name one.")
            return torch.zeros(len(self.steps), dtype=torch.int64)
        seats = _places(names := as_names(self.steps.arrow["agent"]), agents)
        for row in np.flatnonzero(seats < 0):
            raise row_error(self.steps, row, f"has the agent {names[row].as_py()!r}. The game has {listed(agents)}.")
        return torch.from_numpy(seats)

    @cached_property
    def features(self) -> Tensor:
        if "features" not in self.steps:
            raise SparringError(
                "A network needs the column 'features', with a list of numbers in each row. `sparring play` writes it; "
                "for a column of your own, add --column features=NAME."
            )
        return self.vectors("features", required=True)[0]

    @cached_property
    def legal(self) -> Tensor:
        return self.mask("legal")

    @cached_property
    def action(self) -> Tensor:
        """Places among the layout's actions, or points between -1 and 1."""
        require_actions(self.steps)
        if self.layout.box:
            return self._points(self.layout.box)
        places = self._moves(names := as_names(self.steps.arrow["action"]), np.arange(len(self.steps)), "the action")
        for row in np.flatnonzero(~self.legal.numpy()[np.arange(len(places)), places]):
            raise row_error(self.steps, row, f"has the action {names[row].as_py()!r}, which is not legal there.")
        return torch.from_numpy(places)

    def vectors(self, name: str, *, required: bool = False) -> tuple[Tensor, NDArray[np.bool_]]:
        """Features or global features, padded with zeros, and which rows have them."""
        layout, widths = self.layout, np.array([*self.layout.widths.values()])[self.seat.numpy()]
        widths, width = (
            (widths * 0 + layout.global_width, layout.global_width) if "global" in name else (widths, layout.width)
        )
        if not width or name not in self.steps:
            return torch.zeros(len(widths), width), np.full(len(widths), not width)
        return self._numbers(name, self.steps.arrow[name], widths, width, required=required)

    def mask(self, name: str) -> Tensor:
        """A row that lists no legal actions allows all that its agent has."""
        legal = self.layout.allowed[self.seat.numpy()]
        if self.layout.moves and name in self.steps and (column := self.steps.arrow[name]).null_count < len(column):
            lists = self._lists(name, column)
            owners = pc.list_parent_indices(lists).to_numpy()
            legal[owners] = False
            legal[owners, self._moves(as_names(pc.list_flatten(lists)), owners, f"in {name!r} the move")] = True
        return torch.from_numpy(legal)

    def _moves(self, names: Any, owners: Ints, what: str) -> Ints:
        layout, places = self.layout, _places(names, self.layout.moves)
        if layout.numbered and (places < 0).any() and not any(action.isdecimal() for action in layout.moves):
            for seat, menu in enumerate(layout.menus.values()):
                number = _places(names, [*map(str, range(len(menu)))])
                meant = (number >= 0) & (self.seat.numpy()[owners] == seat)
                places[meant] = np.array([layout.places[action] for action in menu])[number[meant]]
        for index in np.flatnonzero(places < 0):
            known = f"The game has {listed(layout.moves, 12)}. If it has more, give it the list of all as `moves`."
            raise row_error(self.steps, owners[index], f"has {what} {names[index].as_py()!r}. {known}")
        return places

    def _points(self, box: Box) -> Tensor:
        column, sizes = self.steps.arrow["action"], np.full(len(self.steps), len(box))
        if not pa.types.is_nested(column.type):  # single numbers, or lists that are written out
            wide, actions = Box([-1e38] * len(box), [1e38] * len(box)), column.to_pylist()
            column = pa.array(points := [wide.read(action) for action in actions], pa.list_(pa.float64()))
            for row in np.flatnonzero([point is None for point in points]):
                raise row_error(self.steps, row, f"has the action {actions[row]!r}. The game takes {box}.")
        low, high = torch.tensor(box.low), torch.tensor(box.high)
        inside = (self._numbers("action", column, sizes, len(box), required=True)[0] - low) / (high - low) * 2 - 1
        for row in np.flatnonzero(inside.abs().amax(1) > 1 + _SLACK):
            raise row_error(self.steps, row, f"has the action {column[row].as_py()}. The game takes {box}.")
        return inside.clamp(-1, 1)

    def _numbers(
        self, name: str, column: Any, sizes: Ints, width: int, *, required: bool
    ) -> tuple[Tensor, NDArray[np.bool_]]:
        lists = self._lists(name, column)
        counts = pc.list_value_length(lists).fill_null(0).to_numpy()
        for row in np.flatnonzero((counts != sizes) & ((counts > 0) | required)):
            raise row_error(self.steps, row, f"has {counts[row]} numbers in {name!r}, and the game has {sizes[row]}.")
        padded = np.zeros((len(counts), width), np.float32)
        try:
            numbers = pc.list_flatten(lists).cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
        except pa.ArrowException as error:
            raise SparringError(f"The column {name!r} must hold flat lists of numbers: {error}.") from error
        padded[np.arange(width) < counts[:, None]] = numbers
        for row in np.flatnonzero(~np.isfinite(padded).all(1)):
            raise row_error(self.steps, row, f"has a value in {name!r} that is not a finite number.")
        return torch.from_numpy(padded), counts > 0

    def _lists(self, name: str, column: Any) -> Any:
        column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        if column.null_count == len(column):
            return pa.nulls(len(column), pa.list_(pa.float64()))
        if "list<" not in str(column.type):
            row = int(np.argmax(column.is_valid().to_numpy(zero_copy_only=False)))
            raise row_error(self.steps, row, f"has {column[row].as_py()!r:.40} in {name!r}, where a list is needed.")
        return column


def as_names(column: Any) -> Any:
    """As text, without spaces around it."""
    if pa.types.is_nested(column.type):
        return pa.array(map(str, column.to_pylist()), pa.string())
    return pc.utf8_trim_whitespace(column.cast(pa.string()))


def _places(names: Any, known: Any) -> Ints:
    """-1 for an unknown name. A spreadsheet or a frame may have made 1.0 of the name 1."""
    options, whole = pa.array([name.strip() for name in known], pa.string()), r"^(-?\d+)\.0+$"
    if (places := pc.index_in(names, options)).null_count:
        places = pc.coalesce(places, pc.index_in(pc.replace_substring_regex(names, whole, r"\1"), options))
    return places.fill_null(-1).to_numpy().astype(np.int64)
