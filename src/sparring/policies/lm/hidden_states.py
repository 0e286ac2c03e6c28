"""A model's hidden states, for clustering and for a critic."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sparring.policies.chat.renderer import Tokens
from sparring.policies.lm.model import decoder_layers, frozen_depth
from sparring.tables import Steps
from sparring.tables.table import Ints, first_rows

_BYTES_KEPT = 2**28


class HiddenStates:
    """Runs each sequence alone, so that no value depends on its batch, and keeps those of frozen layers."""

    def __init__(self, network: Any) -> None:
        layers = decoder_layers(network)
        self._network, self._depth, self._frozen = network, len(layers), frozen_depth(network, layers)
        self._kept: dict[tuple[Tokens, Tokens, int], NDArray[np.float32]] = {}
        self._size = 0

    def of_rows(self, steps: Steps, layer: int | None, *, per_token: bool) -> tuple[Ints, NDArray[np.float32]]:
        """The distinct states, and which of them comes before each row's reply, or before each of its tokens."""
        columns = ["prompt_tokens", *(["tokens"] if per_token else [])]
        case = steps.ids(*columns)
        rows = steps.arrow.select(columns).take(first_rows(case)).to_pylist()
        states = [self._along(tuple(row["prompt_tokens"]), tuple(row.get("tokens", ())[:-1]), layer) for row in rows]
        sizes = np.array([len(part) for part in states])
        offsets = np.cumsum(sizes)[case] - np.cumsum(sizes[case])
        return np.arange(sizes[case].sum()) + np.repeat(offsets, sizes[case]), np.concatenate(states)

    @torch.no_grad()
    def _along(self, prompt: Tokens, reply: Tokens, layer: int | None) -> NDArray[np.float32]:
        """[1 + len(reply), width]: the state after the prompt, and after each token of the reply.

        `layer` counts down from -1 at the top. None is the highest frozen layer, if there is one.
        """
        index = (self._frozen or self._depth) if layer is None else max(1, self._depth + 1 + layer)
        if (key := (prompt, reply, index)) in self._kept:
            return self._kept[key]
        tokens = torch.tensor([prompt + reply], device=self._network.device)
        output = self._network.base_model(input_ids=tokens, use_cache=False, output_hidden_states=True)
        states = output.hidden_states[index][0, len(prompt) - 1 :].float().cpu().numpy().copy()
        if index <= self._frozen and self._size + states.nbytes <= _BYTES_KEPT:
            self._kept[key] = states
            self._size += states.nbytes
        return states
