"""Encodes a step table as a network's tensors. Whatever does not fit the game is refused, and its row is named."""

from collections.abc import Callable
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


def refuse_rows(steps: Steps, faulty: Any, fault: Callable[[int], str]) -> None:
    """Raise an error for the first row that the mask `faulty` marks, if any. `fault` says what is wrong with it."""
    if faulty.any():
        row = int(np.argmax(np.asarray(faulty)))
        raise row_error(steps, row, fault(row))


class EncodedRows:
    """A step table's columns as tensors, each made on first use. Each has the table's rows on its first axis."""

    def __init__(self, steps: Steps, layout: Layout) -> None:
        self.steps, self.layout = steps, layout

    @cached_property
    def seat(self) -> Tensor:
        agents = self.layout.agents
        if "agent" not in self.steps:
            if len(agents) > 1:
                raise SparringError(f"There is no column 'agent', and the game has {listed(agents)}. Name one.")
            return torch.zeros(len(self.steps), dtype=torch.int64)
        names = as_names(self.steps.arrow["agent"])
        seats = _places(names, agents)
        self._refuse(seats < 0, lambda row: f"has the agent {names[row].as_py()!r}. The game has {listed(agents)}.")
        return torch.from_numpy(seats)

    @cached_property
    def features(self) -> Tensor:
        if "features" not in self.steps:
            raise SparringError(
                "A network needs the column 'features', with a list of numbers in each row. `sparring play` writes it; "
                "for a column of your own, add --column features=NAME."
            )
        features, _ = self.vectors("features", required=True)
        return features

    @cached_property
    def legal(self) -> Tensor:
        return self.mask("legal")

    @cached_property
    def action(self) -> Tensor:
        """Places among the layout's actions, or points between -1 and 1."""
        require_actions(self.steps)
        if self.layout.box:
            return self._points(self.layout.box)
        names, rows = as_names(self.steps.arrow["action"]), np.arange(len(self.steps))
        places = self._action_places(names, rows, "the action")
        illegal = ~self.legal.numpy()[rows, places]
        self._refuse(illegal, lambda row: f"has the action {names[row].as_py()!r}, which is not legal there.")
        return torch.from_numpy(places)

    def vectors(self, name: str, *, required: bool = False) -> tuple[Tensor, NDArray[np.bool_]]:
        """Features or global features, padded with zeros, and which rows have them."""
        if "global" in name:
            width = self.layout.global_width
            widths = np.full(len(self.seat), width)
        else:
            width = self.layout.width
            widths = np.array([*self.layout.widths.values()])[self.seat.numpy()]
        if not width or name not in self.steps:
            return torch.zeros(len(widths), width), np.full(len(widths), not width)
        return self._numbers(name, self.steps.arrow[name], widths, width, required=required)

    def mask(self, name: str) -> Tensor:
        """[rows, actions] which are legal. A row that lists none allows all that its agent has."""
        legal = self.layout.allowed[self.seat.numpy()]
        if self.layout.actions and name in self.steps and self.steps.arrow[name].null_count < len(self.steps):
            lists = self._lists(name, self.steps.arrow[name])
            owners = pc.list_parent_indices(lists).to_numpy()
            legal[owners] = False
            places = self._action_places(as_names(pc.list_flatten(lists)), owners, f"in {name!r} the action")
            legal[owners, places] = True
        return torch.from_numpy(legal)

    def _refuse(self, faulty: Any, fault: Callable[[int], str]) -> None:
        refuse_rows(self.steps, faulty, fault)

    def _action_places(self, names: Any, owners: Ints, what: str) -> Ints:
        """Each name's index among the layout's actions. `owners` has the row that each is from."""
        layout, places = self.layout, _places(names, self.layout.actions)
        if layout.numbered and (places < 0).any() and not any(action.isdecimal() for action in layout.actions):
            for seat, menu in enumerate(layout.menus.values()):
                number = _places(names, [*map(str, range(len(menu)))])
                meant = (number >= 0) & (self.seat.numpy()[owners] == seat)
                places[meant] = np.array([layout.indices[action] for action in menu])[number[meant]]
        if (places < 0).any():
            index = np.argmax(places < 0)
            known = f"The game has {listed(layout.actions, 12)}. If it has more, give it the list of all as `moves`."
            raise row_error(self.steps, owners[index], f"has {what} {names[index].as_py()!r}. {known}")
        return places

    def _points(self, box: Box) -> Tensor:
        column, sizes = self.steps.arrow["action"], np.full(len(self.steps), len(box))
        if not pa.types.is_nested(column.type):  # single numbers, or lists that are written out
            wide, actions = Box([-1e38] * len(box), [1e38] * len(box)), column.to_pylist()
            points = [wide.read(action) for action in actions]
            unread = np.array([point is None for point in points])
            self._refuse(unread, lambda row: f"has the action {actions[row]!r}. The game takes {box}.")
            column = pa.array(points, pa.list_(pa.float64()))
        low, high = torch.tensor(box.low), torch.tensor(box.high)
        numbers, _ = self._numbers("action", column, sizes, len(box), required=True)
        scaled = (numbers - low) / (high - low) * 2 - 1
        outside = scaled.abs().amax(1) > 1 + _SLACK
        self._refuse(outside, lambda row: f"has the action {column[row].as_py()}. The game takes {box}.")
        return scaled.clamp(-1, 1)

    def _numbers(
        self, name: str, column: Any, sizes: Ints, width: int, *, required: bool
    ) -> tuple[Tensor, NDArray[np.bool_]]:
        lists = self._lists(name, column)
        counts = pc.list_value_length(lists).fill_null(0).to_numpy()
        misfit = (counts != sizes) & ((counts > 0) | required)
        self._refuse(misfit, lambda row: f"has {counts[row]} numbers in {name!r}, and the game has {sizes[row]}.")
        padded = np.zeros((len(counts), width), np.float32)
        try:
            numbers = pc.list_flatten(lists).cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
        except pa.ArrowException as error:
            raise SparringError(f"The column {name!r} must hold flat lists of numbers: {error}.") from error
        padded[np.arange(width) < counts[:, None]] = numbers
        self._refuse(~np.isfinite(padded).all(1), lambda row: f"has a value in {name!r} that is not a finite number.")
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
    """Each name's index in `known`, or -1. A spreadsheet or a frame may have made 1.0 of the name 1."""
    options, whole = pa.array([name.strip() for name in known], pa.string()), r"^(-?\d+)\.0+$"
    places = pc.index_in(names, options)
    if places.null_count:
        places = pc.coalesce(places, pc.index_in(pc.replace_substring_regex(names, whole, r"\1"), options))
    return places.fill_null(-1).to_numpy().astype(np.int64)
