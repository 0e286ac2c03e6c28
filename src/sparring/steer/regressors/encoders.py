"""From a view, and perhaps an action, to numbers."""

from functools import lru_cache
from typing import Any

import numpy as np

from sparring.core.errors import SparringError
from sparring.games import View
from sparring.games.base import Action
from sparring.games.layout import Layout
from sparring.policies import Request
from sparring.tables import Steps
from sparring.tables.table import Floats

_KEPT = 2**15


class Features:
    """The view's features, the seat, and the action: one of those listed, or a point of the box."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def __call__(self, agent: str, view: View, action: Action | None) -> Floats:
        layout = self._layout
        if len(view.features) != layout.widths.get(agent):
            raise SparringError(
                f"This value-model was made for {layout.summary()}, but {agent} has {len(view.features)} features."
            )
        if layout.box:
            made = [*action, 1] if action is not None else [0] * (len(layout.box) + 1)
        else:
            made = [action == other for other in layout.moves]
        padding, seat = [0] * (layout.width - len(view.features)), [agent == other for other in layout.agents]
        return np.array([*view.features, *padding, *seat, *made], np.float32)


class States:
    """A frozen language model's state after the prompt, and its mean state over the tokens of the action."""

    def __init__(self, model: Any, layer: int) -> None:
        self._model, self._layer, self._kept = model, layer, lru_cache(_KEPT)(self._read)

    def __call__(self, agent: str, view: View, action: Action | None) -> Floats:
        return self._kept(view, action)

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
