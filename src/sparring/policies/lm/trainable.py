"""The trainable part of a language model: scores rows with a gradient, and gives hidden states."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparring.core.errors import SparringError, listed
from sparring.policies.chat.renderer import Renderer, Tokens
from sparring.policies.lm.engines.base import Engine
from sparring.policies.lm.engines.budgets import Budgets, automatic, is_out_of_memory
from sparring.policies.lm.engines.decoder import Unsupported
from sparring.policies.lm.engines.packed import Packed
from sparring.policies.lm.engines.padded import Padded, longest_stored
from sparring.policies.lm.logprobs import Reply, score_replies
from sparring.policies.lm.model import Model, decoder_layers, frozen_depth
from sparring.tables import Steps
from sparring.tables.table import Ints, first_rows

_HIDDEN_BYTES_KEPT = 2**28


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """Which engine runs the model, and its budgets. `LanguageModel` explains them."""

    share_prefixes: bool
    token_budget: int | Literal["auto"]
    kv_budget: int | Literal["auto"]
    trunk_cache_mb: float | Literal["auto"]
    gradient_checkpointing: bool | Literal["auto"]


class TrainableLM:
    """A model on its engine. With `chooses`, a row that lists its `legal` actions is scored among those alone.

    Attributes:
        weights: The trainable ones, by name.
        sharded: FSDP has the weights, so an engine must keep nothing that it has made from them.
    """

    sharded = False

    def __init__(self, model: Model, renderer: Renderer, settings: EngineSettings, *, chooses: bool) -> None:
        self.model, self._renderer, self._settings, self._chooses = model, renderer, settings, chooses
        self.weights = self.find_weights()

    @cached_property
    def budgets(self) -> Budgets:
        return self.budgets_for(self.model.network)

    def budgets_for(self, network: Any) -> Budgets:
        given = {name: getattr(self._settings, name) for name in Budgets._fields}
        chosen = automatic(network, checkpointing=self._settings.gradient_checkpointing is True)
        return chosen._replace(**{name: value for name, value in given.items() if value != "auto"})

    @contextmanager
    def out_of_memory_explained(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise SparringError(
                f"{self.model.source} ran out of memory on {self.model.network.device}. Lower the policy's budgets, "
                f"which are {listed([f'{name}={value:.0f}' for name, value in self.budgets._asdict().items()])}. "
                "Or set gradient_checkpointing=true. A new run can also train fewer `layers`, or lower max_context."
            ) from error

    @cached_property
    def engine(self) -> Engine:
        return self.engine_on(self.model.network, self.budgets)

    def engine_on(self, network: Any, budgets: Budgets) -> Engine:
        """An engine for the model's modules, or for a copy of them."""
        settings = self._settings
        stored = longest_stored(settings.gradient_checkpointing, network.device, budgets.token_budget)
        padded = Padded(network, budgets.token_budget, budgets.kv_budget, stored)
        if not settings.share_prefixes:
            return padded
        try:
            return Packed(
                padded, int(budgets.trunk_cache_mb * 2**20), self._renderer.template.ends, sharded=self.sharded
            )
        except Unsupported as reason:
            logging.getLogger("sparring").warning(
                "%s runs on the slower padded engine, without prefix sharing: %s.", self.model.source, reason
            )
            return padded

    @cached_property
    def hidden_states(self) -> "HiddenStates":
        return HiddenStates(self.model.network)

    @property
    def changes(self) -> int:
        """Rises whenever a weight is changed in place, which torch counts."""
        return sum(weight._version for weight in self.weights.values())

    def make_trainable(self, rank: int, alpha: float, top: int, targets: Sequence[str], seed: int) -> None:
        self.model.make_trainable(rank, alpha, top, targets, seed)
        self.weights = self.find_weights()
        for name in ("budgets", "engine", "hidden_states"):  # all depend on which layers are frozen
            vars(self).pop(name, None)

    def score(self, steps: Steps, temperature: float, **what: bool) -> Iterator[tuple[Ints, Tensor]]:
        """Yield some of the table's token positions, and [2, those] as `score_replies` gives them."""
        reply_of_row, replies = self._distinct(steps)
        sizes = np.array([len(reply.tokens) for reply in replies])
        row_sizes = sizes[reply_of_row]
        owner = np.repeat(reply_of_row, row_sizes)  # [positions]: the reply that each belongs to
        offset = np.arange(len(owner)) - np.repeat(np.cumsum(row_sizes) - row_sizes, row_sizes)
        for indices, scores in score_replies(self.engine, replies, temperature, **what):
            start = np.full(len(replies), -1)
            start[indices] = np.cumsum(sizes[indices]) - sizes[indices]
            positions = np.flatnonzero(start[owner] >= 0)
            source = torch.from_numpy(start[owner[positions]] + offset[positions]).to(scores.device)
            yield positions, scores.index_select(1, source)

    def open_positions(self, steps: Steps) -> NDArray[np.bool_]:
        reply_of_row, replies = self._distinct(steps)
        masks = [np.isin(np.arange(len(reply.tokens)), reply.open_positions()) for reply in replies]
        return np.concatenate([masks[index] for index in reply_of_row])

    def _distinct(self, steps: Steps) -> tuple[Ints, list[Reply]]:
        """Each row's index among the distinct replies, and those replies."""
        optional = ["forced_tokens", "legal"] if self._chooses else ["forced_tokens"]
        columns = ["prompt_tokens", "tokens", *(name for name in optional if name in steps)]
        reply_of_row = steps.ids(*columns)
        rows = steps.arrow.select(columns).take(first_rows(reply_of_row)).to_pylist()
        return reply_of_row, [Reply.of_row(row, self._renderer) for row in rows]

    def find_weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.model.network.named_parameters() if weight.requires_grad}


class HiddenStates:
    """Hidden states, for clustering and for a critic. Each sequence runs alone, so no value depends on its batch."""

    def __init__(self, network: Any) -> None:
        layers = decoder_layers(network)
        self._network, self._depth, self._frozen = network, len(layers), frozen_depth(network, layers)
        self._kept: dict[tuple[Tokens, Tokens, int], NDArray[np.float32]] = {}  # only of frozen layers
        self._size = 0

    def of_rows(self, steps: Steps, layer: int | None, *, per_token: bool) -> tuple[Ints, NDArray[np.float32]]:
        """The distinct states, and which of them comes before each row's reply, or before each of its tokens."""
        columns = ["prompt_tokens", *(["tokens"] if per_token else [])]
        distinct = steps.ids(*columns)
        rows = steps.arrow.select(columns).take(first_rows(distinct)).to_pylist()
        states = [self._along(tuple(row["prompt_tokens"]), tuple(row.get("tokens", ())[:-1]), layer) for row in rows]
        sizes = np.array([len(part) for part in states])
        offsets = np.cumsum(sizes)[distinct] - np.cumsum(sizes[distinct])
        return np.arange(sizes[distinct].sum()) + np.repeat(offsets, sizes[distinct]), np.concatenate(states)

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
        if index <= self._frozen and self._size + states.nbytes <= _HIDDEN_BYTES_KEPT:
            self._kept[key] = states
            self._size += states.nbytes
        return states
