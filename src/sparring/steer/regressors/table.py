"""A number for each observation and move. It plays with NumPy alone; only training needs torch."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sparring.core.io import check_version, read_json, write_json
from sparring.steer.regressors.base import Query
from sparring.tables.table import Floats

if TYPE_CHECKING:
    from torch import Tensor

    from sparring.steer.regressors.head import Lookup

VERSION = 1
_FILE, _BLOCK = "values.json", 4096
_Key = tuple[tuple[tuple[str, str], ...], tuple[str, ...]]


class ValueTable:
    """An action that it has never met counts as much as the state, and such a state as 0."""

    def __init__(self, start: Path | None) -> None:
        self._slots: dict[_Key, int] = {}
        self._blocks: list[Floats] = []  # so that no weight changes shape under the optimiser
        self._lookup: Lookup | None = None
        if start:
            check_version(start / _FILE, saved := read_json(start / _FILE), VERSION)
            for seats, actions, value in saved["values"]:
                block, offset = divmod(self._claim((tuple(map(tuple, seats)), tuple(actions))), _BLOCK)
                self._blocks[block][offset] = value

    def predict(self, queries: Sequence[Query], places: int) -> list[float]:
        return [self._value(*_key(query)) for query in queries]

    def inputs(self, queries: Sequence[Query], places: int, seed: int) -> "Tensor":
        import torch

        return torch.tensor([self._claim(_key(query)) for query in queries])

    @property
    def module(self) -> "Lookup":
        from sparring.steer.regressors.head import Lookup

        self._lookup = self._lookup or Lookup()
        self._lookup.cover(self._blocks)
        return self._lookup

    def save(self, folder: Path) -> None:
        write_json(folder / _FILE, {"version": VERSION, "values": [[*key, self._value(*key)] for key in self._slots]})

    def _value(self, seats: tuple[tuple[str, str], ...], actions: tuple[str, ...]) -> float:
        if (slot := self._slots.get((seats, actions))) is None:
            return self._value(seats, actions[:-1]) if actions else 0.0
        return float(self._blocks[slot // _BLOCK][slot % _BLOCK])

    def _claim(self, key: _Key) -> int:
        if (slot := self._slots.setdefault(key, len(self._slots))) == len(self._blocks) * _BLOCK:
            self._blocks.append(np.zeros(_BLOCK))
        return slot


def _key(query: Query) -> _Key:
    actions = tuple(action if isinstance(action, str) else json.dumps(action) for action in query.moves)
    return tuple((agent, view.observation) for agent, view in query.seats), actions
