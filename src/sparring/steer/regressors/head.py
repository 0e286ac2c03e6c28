"""The trained part of a regressor, in torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from sparring.core.io import check_version, read_json, write_json
from sparring.games import View
from sparring.games.base import Action
from sparring.policies.network import storage
from sparring.policies.network.layers import Seated, Shape
from sparring.steer.regressors.base import Query
from sparring.tables.table import Floats

VERSION = 1
_FILE = "head.json"


class Encoder(Protocol):
    def __call__(self, agent: str, view: View, action: Action | None) -> Floats:
        """Always equally many numbers."""


class Head:
    """Small networks over the numbers that an encoder gives for each seat, standardised by the first examples."""

    def __init__(self, encoder: Encoder, hidden: tuple[int, ...], heads: int, start: Path | None) -> None:
        self._encoder, self._shape, self._heads, self._width = encoder, Shape(hidden), heads, 0
        self.module: _Layers | None = None
        if start:
            check_version(start / _FILE, saved := read_json(start / _FILE), VERSION)
            if saved["width"]:
                storage.load_weights(self._build(saved["width"], 0), start)

    @torch.no_grad()
    def predict(self, queries: Sequence[Query], places: int) -> list[float]:
        if self.module is None or not queries:
            return [0.0] * len(queries)
        return self.module(self._encoded(queries, places)).amax(0).tolist()

    def inputs(self, queries: Sequence[Query], places: int, seed: int) -> Tensor:
        inputs = self._encoded(queries, places)
        if self.module is None:
            self._build(inputs.shape[1], seed).standardize(inputs)
        return inputs

    def save(self, folder: Path) -> None:
        write_json(folder / _FILE, {"version": VERSION, "width": self._width})
        if self.module:
            storage.save_weights(self.module, folder)

    def _build(self, width: int, seed: int) -> "_Layers":
        draw, self._width = torch.Generator().manual_seed(seed), width
        self.module = _Layers(width, 1, self._shape, draw, self._heads, gain=0.0)
        return self.module

    def _encoded(self, queries: Sequence[Query], places: int) -> Tensor:
        rows = []
        for seats, actions in queries:
            parts = [
                self._encoder(*seat, action) for seat, action in zip(seats, [*actions, *[None] * places], strict=False)
            ]
            rows.append(np.concatenate([*parts, np.zeros((places - len(parts)) * len(parts[0]))], dtype=np.float32))
        return torch.from_numpy(np.stack(rows))


class _Layers(Seated):
    def forward(self, inputs: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(inputs, inputs.new_zeros(len(inputs)))[..., 0]


class Lookup(nn.Module):
    """A table's numbers as weights, in the same memory."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ParameterList()

    def cover(self, blocks: Sequence[Floats]) -> None:
        self.blocks.extend(nn.Parameter(torch.from_numpy(block)) for block in blocks[len(self.blocks) :])

    def forward(self, slots: Tensor) -> Tensor:
        return torch.cat([*self.blocks]).index_select(0, slots)[None]
