import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY
from functools import cached_property, lru_cache
from math import exp, isnan
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor

from sparring import catalogue
from sparring.errors import SparringError
from sparring.games import View
from sparring.policies.conversation import read_reply
from sparring.policies.distribution import Menu, legal_moves
from sparring.policies.interface import Decision, Request, Scores
from sparring.policies.lm.chat import Chat, Choices, Prompt
from sparring.policies.lm.engine import Engine
from sparring.policies.lm.model import Model, choose_device, choose_dtype
from sparring.policies.lm.padded import Padded
from sparring.policies.lm.sampling import Sample, Sampler
from sparring.policies.lm.scoring import Reply, score_replies
from sparring.policies.lm.states import HiddenStates
from sparring.tables import Steps
from sparring.tables.table import Ints, first_rows

_MENUS_KEPT = 16_384


@dataclass(config=catalogue.STRICT, eq=False)
class LanguageModel:
    """A Transformers language model, as in hf:NAME or hf:FOLDER.

    Attributes:
        model: A name on the Hugging Face Hub, or a folder with a model or a PEFT adapter.
        mode: `choose` picks among the legal moves' tokens, so it is never invalid and its probabilities are
            exact. `reason` writes freely, and ends with its move in square brackets.
        temperature: For sampling and training alike. 0 takes the likeliest token, and cannot be trained.
        max_new_tokens: The longest reply in `reason` mode.
        lora_rank: Of the adapter that training adds. 0 trains the weights themselves.
        lora_alpha: The adapter is scaled by lora_alpha / lora_rank.
        lora_targets: The linear layers to adapt, such as q_proj. By default all of them.
        layers: Train only this many top layers, which lets the rest be cached. 0 trains all.
        token_budget: The most tokens in one forward pass, which bounds the memory of an update.
        kv_budget: The most tokens in the key-value cache while generating.
        trunk_cache_mb: Memory for the output of the frozen lower layers.
        tuned: False runs plain padded rows.
        revision: The base model's branch or commit on the Hub.
        device: By default CUDA, MPS or the CPU, whichever is found first.
        dtype: By default bfloat16 for an adapter on a GPU that has it, else float32.
    """

    model: str
    _: KW_ONLY
    mode: Literal["choose", "reason"] = "choose"
    temperature: NonNegativeFloat = 1.0
    max_new_tokens: PositiveInt = 256
    lora_rank: NonNegativeInt = 8
    lora_alpha: PositiveFloat = 16.0
    lora_targets: tuple[str, ...] = ()
    layers: NonNegativeInt = 0
    token_budget: PositiveInt = 512
    kv_budget: PositiveInt = 16_384
    trunk_cache_mb: NonNegativeFloat = 1024.0
    tuned: bool = True
    revision: str | None = None
    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"

    def __post_init__(self) -> None:
        device = choose_device(self.device)
        dtype = choose_dtype(self.dtype, device, full_weights=self.lora_rank == 0)
        self._model = Model(self.model, self.revision, device, dtype)
        self.model, self.revision = self._model.source, self._model.revision
        self._chat = Chat(self._model.tokenizer, reason=self.mode == "reason")
        self._choices = lru_cache(_MENUS_KEPT)(lambda legal: Choices(legal, self._chat, self._model.ends[0]))
        self._menus: dict[View, Menu] = {}
        self._weights = self._find_weights()
        self._version = self._weights_version()

    @cached_property
    def _engine(self) -> Engine:
        plain = Padded(self._model.network, self.token_budget, self.kv_budget)
        if not self.tuned:
            return plain
        from sparring.policies.lm.decoder import Unsupported
        from sparring.policies.lm.packed import Packed

        try:
            return Packed(plain, int(self.trunk_cache_mb * 2**20), self._model.ends)
        except Unsupported as reason:
            logging.getLogger("sparring").warning("%s runs on the slower plain path: %s.", self.model, reason)
            return plain

    @cached_property
    def _states(self) -> HiddenStates:
        return HiddenStates(self._model.network)

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        if self.mode == "reason":
            return self._reason(requests)
        return [menu.draw(r.seed, r.prefix) for menu, r in zip(self._choose(requests), requests, strict=True)]

    def probabilities(self, requests: Sequence[Request]) -> list[Sequence[float]] | None:
        """The chance of each legal move, or None in `reason` mode, where it cannot be known."""
        return [menu.probabilities for menu in self._choose(requests)] if self.mode == "choose" else None

    def prompt_tokens(self, view: View, memory: Any = None) -> Sequence[int]:
        return self._chat.prompt(view).tokens

    def hidden_states(self, steps: Steps, *, layer: int | None, per_token: bool = False) -> tuple[Ints, Any]:
        return self._states.of_rows(steps, layer, per_token=per_token)

    def start_training(self, seed: int) -> None:
        if self.temperature == 0:
            raise SparringError("A policy cannot learn at temperature 0, where it tries nothing new. Use 1.")
        self._model.make_trainable(self.lora_rank, self.lora_alpha, self.layers, self.lora_targets, seed)
        self._weights = self._find_weights()
        for name in ("_engine", "_states"):  # the frozen trunk has changed
            vars(self).pop(name, None)
        self._forget()

    def weights(self) -> dict[str, Tensor]:
        return self._weights

    @contextmanager
    def learning(self) -> Iterator[None]:
        self._forget(learning=True)  # also what evaluation left behind, which must not shape a training batch
        try:
            yield
        finally:
            self._forget()

    def score(self, steps: Steps, *, entropy: bool = True) -> Iterator[Scores]:
        self._forget_if_changed()
        columns = ["prompt_tokens", "tokens", *(["legal"] if self.mode == "choose" else [])]
        case = steps.ids(*columns)  # identical rows share one result
        replies = [self._reply(**row) for row in steps.arrow.select(columns).take(first_rows(case)).to_pylist()]
        sizes = np.array([len(reply.tokens) for reply in replies])
        owner = np.repeat(case, sizes[case])  # [positions]: the reply that each belongs to
        offset = np.arange(len(owner)) - np.repeat(np.cumsum(sizes[case]) - sizes[case], sizes[case])
        for indices, scores in score_replies(self._engine, replies, self.temperature, entropy=entropy):
            start = np.full(len(replies), -1)
            start[indices] = np.cumsum(sizes[indices]) - sizes[indices]
            positions = np.flatnonzero(start[owner] >= 0)
            source = torch.from_numpy(start[owner[positions]] + offset[positions]).to(scores.device)
            yield Scores(positions, *scores.index_select(1, source))

    def save(self, folder: Path) -> dict[str, Any]:
        self._model.save(folder)
        settings = catalogue.describe("policy", self)
        return {key: value for key, value in settings.items() if key != "revision"} | {"model": ".", "device": "auto"}

    @torch.no_grad()
    def _choose(self, requests: Sequence[Request]) -> list[Menu]:
        self._forget_if_changed()
        if len(self._menus) > _MENUS_KEPT:
            self._menus.clear()
        views = [view for view in dict.fromkeys(request.view for request in requests) if view not in self._menus]
        replies = []
        for view in views:
            choices = self._choices(legal_moves(view))
            prompt = self._prompt(view, room=max(map(len, choices.sequences)))
            replies += [Reply(prompt.tokens, tokens, choices) for tokens in choices.sequences]
        scored: dict[int, list[list[float]]] = {}
        for indices, scores in score_replies(self._engine, replies, self.temperature, sampling=True):
            parts = scores.cpu().split([len(replies[index].tokens) for index in indices], 1)
            scored |= {index: part.tolist() for index, part in zip(indices, parts, strict=True)}
        samples = (
            Sample(r.prompt, 0, list(r.tokens), scored[i][0], scored[i][1], "stop") for i, r in enumerate(replies)
        )
        for view in views:
            decisions = [self._decision(view, next(samples), action, action) for action in legal_moves(view)]
            odds = np.array([exp(decision.columns["logprob"]) for decision in decisions])
            self._menus[view] = Menu((odds / odds.sum()).tolist(), decisions)
        return [self._menus[request.view] for request in requests]

    @torch.no_grad()
    def _reason(self, requests: Sequence[Request]) -> list[Decision]:
        self._forget_if_changed()
        prompts = [self._prompt(request.view, room=len(request.prefix) + self.max_new_tokens) for request in requests]
        samples = [Sample((*p.tokens, *r.prefix), r.seed) for p, r in zip(prompts, requests, strict=True)]
        self._engine.generate(samples, Sampler(self.temperature, self.max_new_tokens, self._model.ends))
        decisions = []
        for request, prompt, sample in zip(requests, prompts, samples, strict=True):
            written = [*request.prefix, *sample.tokens[: -1 if sample.finish_reason == "stop" else None]]
            text = self._chat.tokenizer.decode(written[: self.max_new_tokens])
            action, reasoning = read_reply(text, request.view.actions, thinking=prompt.thinking)
            decisions.append(self._decision(request.view, sample, action, text, reasoning=reasoning))
        return decisions

    def _decision(self, view: View, sample: Sample, action: str | None, text: str, **more: str) -> Decision:
        if isnan(logprob := sum(sample.logprobs)):
            raise SparringError(f"The model {self.model} gave probabilities that are not numbers.")
        columns = {
            "legal": view.actions,
            "logprob": logprob,
            "entropy": sum(sample.entropies),
            "messages": self._chat.prompt(view).messages,
            "response": text,
            **more,
            "finish_reason": sample.finish_reason,
            "prompt_tokens": sample.prompt,
            "tokens": sample.tokens,
            "token_logprobs": sample.logprobs,
            "token_entropies": sample.entropies,
        }
        return Decision(action, columns=columns)

    def _reply(self, prompt_tokens: list[int], tokens: list[int], legal: list[str] | None = None) -> Reply:
        return Reply(tuple(prompt_tokens), tuple(tokens), self._choices(tuple(legal)) if legal else None)

    def _prompt(self, view: View, room: int) -> Prompt:
        prompt = self._chat.prompt(view)
        limit = getattr(self._model.network.config, "max_position_embeddings", None)
        if limit and len(prompt.tokens) + room > limit:
            raise SparringError(
                f"A prompt of {len(prompt.tokens)} tokens and a reply of up to {room} do not fit the {limit} "
                f"positions of {self.model}. Lower max_new_tokens, or use a model with a longer context."
            )
        return prompt

    def _find_weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self._model.network.named_parameters() if weight.requires_grad}

    def _weights_version(self) -> int:
        return sum(weight._version for weight in self._weights.values())  # torch counts changes in place

    def _forget_if_changed(self) -> None:
        if self._version != self._weights_version():
            self._forget()

    def _forget(self, *, learning: bool = False) -> None:
        self._menus.clear()
        self._engine.reset(learning=learning)
        self._version = self._weights_version()
