"""The torch part of a value model: small networks over features or over a language model's hidden states."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparring.core.errors import SparringError
from sparring.core.io import check_version, read_json, write_json
from sparring.games import View
from sparring.games.base import Action
from sparring.games.layout import Layout
from sparring.policies import Request
from sparring.policies.network import storage
from sparring.policies.network.layers import AgentMLP, MLPShape
from sparring.steer.scorer import Query
from sparring.tables import Steps
from sparring.tables.table import Floats

VERSION = 1
_FILE = "head.json"
_CACHED_STATES = 2**15

Encoder = Callable[[str, View, Action | None], Floats]  # to a vector, always of the same length


class FeatureEncoder:
    """The view's features, the agent, and the action: one of those listed, or a point of the box."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def __call__(self, agent: str, view: View, action: Action | None) -> Floats:
        layout = self._layout
        if len(view.features) != layout.widths.get(agent):
            raise SparringError(
                f"This value-model was encoded for {layout.summary()}, but {agent} has {len(view.features)} features."
            )
        if layout.box:
            encoded = [*action, 1] if action is not None else [0] * (len(layout.box) + 1)
        else:
            encoded = [action == other for other in layout.actions]
        padding, identity = [0] * (layout.width - len(view.features)), [agent == other for other in layout.agents]
        return np.array([*view.features, *padding, *identity, *encoded], np.float32)


class HiddenStateEncoder:
    """A frozen language model's state after the prompt, and its mean state over the tokens of the action."""

    def __init__(self, model: Any, layer: int) -> None:
        self._model, self._layer, self._cached = model, layer, lru_cache(_CACHED_STATES)(self._read)

    def __call__(self, agent: str, view: View, action: Action | None) -> Floats:
        return self._cached(view, action)

    def _read(self, view: View, action: Action | None) -> Floats:
        row = {"prompt_tokens": self._model.prompt_tokens(view), "tokens": [0]}  # the last token is not read
        if action is not None:
            followed = self._model.follow(Request(view=view, agent=""), action)
            if followed.truncated:
                raise SparringError(f"The scorer cannot read this view. {followed.truncated}")
            row = {name: followed.columns[name] for name in row}
        steps = Steps([{"episode": 0, "reward": 0.0, **row}])
        _, states = self._model.hidden_states(steps, layer=self._layer, per_token=True)
        return np.concatenate([states[0], states[1:].sum(0) / max(len(states) - 1, 1)])


class HeadRegressor:
    """Small networks over the numbers that an encoder gives for each agent, standardised by the first examples."""

    def __init__(self, encoder: Encoder, hidden: tuple[int, ...], heads: int, start: Path | None) -> None:
        self._encoder, self._shape, self._heads, self._width = encoder, MLPShape(hidden), heads, 0
        self.module: _Layers | None = None
        if start:
            saved = read_json(start / _FILE)
            check_version(start / _FILE, saved, VERSION)
            if saved["width"]:
                storage.load_weights(self._build(saved["width"], 0), start)

    @torch.no_grad()
    def predict(self, queries: Sequence[Query], team_size: int) -> list[float]:
        if self.module is None or not queries:
            return [0.0] * len(queries)
        return self.module(self._encoded(queries, team_size)).amax(0).tolist()

    def inputs(self, queries: Sequence[Query], team_size: int, seed: int) -> Tensor:
        inputs = self._encoded(queries, team_size)
        if self.module is None:
            self._build(inputs.shape[1], seed).standardize(inputs)
        return inputs

    def save(self, folder: Path) -> None:
        write_json(folder / _FILE, {"version": VERSION, "width": self._width})
        if self.module:
            storage.save_weights(self.module, folder)

    def _build(self, width: int, seed: int) -> "_Layers":
        rng, self._width = torch.Generator().manual_seed(seed), width
        self.module = _Layers(width, 1, self._shape, rng, self._heads, gain=0.0)
        return self.module

    def _encoded(self, queries: Sequence[Query], team_size: int) -> Tensor:
        rows = []
        for query in queries:
            pairs = zip_longest(query.views, query.actions)
            parts = [self._encoder(agent, view, action) for (agent, view), action in pairs]
            rows.append(np.concatenate([*parts, np.zeros((team_size - len(parts)) * len(parts[0]))], dtype=np.float32))
        return torch.from_numpy(np.stack(rows))


class _Layers(AgentMLP):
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
