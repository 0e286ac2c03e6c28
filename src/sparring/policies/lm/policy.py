import datetime
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY
from functools import cached_property
from math import inf
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BeforeValidator, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.games import View
from sparring.policies.base import Decision, Request, Scores
from sparring.policies.chat.reasoning import DELIMITERS
from sparring.policies.chat.renderer import Chat
from sparring.policies.chat.template import Template
from sparring.policies.lm.acting import Chooser, write
from sparring.policies.lm.engines.base import Engine, Sampler
from sparring.policies.lm.engines.padded import Padded, longest_stored
from sparring.policies.lm.hidden_states import HiddenStates
from sparring.policies.lm.logprobs import Part, Reply, score_replies
from sparring.policies.lm.model import Model, choose_device, choose_dtype
from sparring.policies.lm.teacher_forcing import TeacherForcer
from sparring.tables import Steps
from sparring.tables.table import Ints, first_rows

_Day = Annotated[str, BeforeValidator(lambda day: datetime.date.fromisoformat(str(day)).isoformat())]


@dataclass(config=registry.STRICT, eq=False)
class LanguageModel:
    """A Transformers language model, as in hf:NAME or hf:FOLDER.

    Attributes:
        model: A name on the Hugging Face Hub, or a folder with a model or a PEFT adapter.
        mode: `choose` picks among the legal actions' tokens, so it is never invalid and its probabilities are
            exact. `reason` writes freely, and ends with its action in square brackets. Where a game lists no
            moves, both write freely.
        temperature: For sampling and training alike. 0 takes the likeliest token, and cannot be trained.
        max_new_tokens: The longest reply that it writes freely. One that is cut there is an invalid action.
        history: Each seat keeps a chat through an episode. In a game that is a conversation it always does.
        keep_reasoning: Earlier replies stay as they were written, also where the chat template would drop their
            thinking. A chat is then always one sequence in training.
        max_context: The most tokens of a prompt and its reply. By default all that the model can take.
        overflow: When they do not fit, `truncate` ends the episode, and `drop-oldest` leaves out early turns.
        thinking_budget: After this many tokens, an open thought is closed for the model.
        template_args: For the chat template, such as {enable_thinking = false}.
        date: For a chat template that writes today's date, as in "2025-01-31". By default the day on which the
            model is loaded, which a run records.
        lora_rank: Of the adapter that training adds. 0 trains the weights themselves.
        lora_alpha: The adapter is scaled by lora_alpha / lora_rank.
        lora_targets: The linear layers to adapt, such as q_proj. By default all of them, and a mixture's experts.
        layers: Train only this many top layers, which lets the rest be cached. 0 trains all.
        token_budget: The most tokens in one forward pass, which bounds the memory of an update.
        gradient_checkpointing: Run each layer again for the gradient, which saves most of a pass's memory. By
            default only on a GPU, and for a sequence that is longer than `token_budget`.
        kv_budget: The most tokens in the key-value cache while generating, and again between turns.
        trunk_cache_mb: Memory for the output of the frozen lower layers.
        tuned: False runs plain padded rows.
        revision: The base model's branch or commit on the Hub.
        device: By default CUDA if it is there, or else the CPU.
        dtype: By default bfloat16 for an adapter on a GPU that has it, else float32.
    """

    model: str
    _: KW_ONLY
    mode: Literal["choose", "reason"] = "choose"
    temperature: NonNegativeFloat = 1.0
    max_new_tokens: PositiveInt = 256
    history: bool = False
    keep_reasoning: bool = False
    max_context: PositiveInt | None = None
    overflow: Literal["truncate", "drop-oldest"] = "truncate"
    thinking_budget: NonNegativeInt | None = None
    template_args: dict[str, Any] | None = None
    date: _Day | None = None
    lora_rank: NonNegativeInt = 8
    lora_alpha: PositiveFloat = 16.0
    lora_targets: tuple[str, ...] = ()
    layers: NonNegativeInt = 0
    token_budget: PositiveInt = 512
    gradient_checkpointing: bool | Literal["auto"] = "auto"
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
        positions = getattr(self._model.network.config.get_text_config(), "max_position_embeddings", None)
        template = Template(
            self._model.tokenizer,
            self.template_args or {},
            keep_reasoning=self.keep_reasoning,
            date=self.date,
            stops=self._model.stops,
        )
        self.date, self._ends = template.date, template.ends
        self._chat = Chat(
            template,
            reason=self.mode == "reason",
            history=self.history,
            limit=min(self.max_context or inf, positions or inf),
            drops=self.overflow == "drop-oldest",
        )
        closing = self._chat.end_of_thinking(template.format.delimiters or DELIMITERS[0])
        if (self.thinking_budget or -inf) + len(closing) >= self.max_new_tokens:
            raise SparringError("thinking_budget leaves no room for an answer. Lower it, or raise max_new_tokens.")
        self._chooser = Chooser(self._chat)
        self._teacher_forcer = TeacherForcer(self._chat, self._chooser, self.max_new_tokens)
        self._score_elsewhere: Callable[..., Iterator[Part]] | None = None
        self._weights = self._find_weights()
        self._version = self._weights_version()

    @cached_property
    def _engine(self) -> Engine:
        stored = longest_stored(self.gradient_checkpointing, self._model.network.device, self.token_budget)
        plain = Padded(self._model.network, self.token_budget, self.kv_budget, stored)
        if not self.tuned:
            return plain
        from sparring.policies.lm.engines.decoder import Unsupported
        from sparring.policies.lm.engines.packed import Packed

        try:
            return Packed(plain, int(self.trunk_cache_mb * 2**20), self._ends)
        except Unsupported as reason:
            logging.getLogger("sparring").warning("%s runs on the slower plain path: %s.", self.model, reason)
            return plain

    @cached_property
    def _states(self) -> HiddenStates:
        return HiddenStates(self._model.network)

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        self._forget_if_changed()
        sampler = Sampler(self.temperature, self.max_new_tokens, self._ends)
        chosen = [request for request in requests if not self._writes(request)]
        menus = iter(self._chooser.menus(self._engine, chosen, self.temperature))
        written = iter(
            write(self._engine, self._chat, sampler, list(filter(self._writes, requests)), self.thinking_budget)
        )
        return [next(written) if self._writes(r) else next(menus).draw(r.seed, r.prefix) for r in requests]

    def probabilities(self, requests: Sequence[Request]) -> list[Sequence[float]] | None:
        """Each legal action's chance. None where a view does not settle it: in `reason` mode, or with a history."""
        if self.mode == "reason" or self.history:
            return None
        self._forget_if_changed()
        menus = self._chooser.menus(self._engine, requests, self.temperature) if requests else []
        for reason in filter(None, (menu.decisions[0].truncated for menu in menus)):
            raise SparringError(reason)
        return [menu.probabilities for menu in menus]

    def follow(self, request: Request, action: str) -> Decision:
        return self._teacher_forcer.in_view(request, {"action": action}, writes=self._writes(request))

    def repeat(self, request: Request | None, row: Mapping[str, Any], memory: Any) -> Decision:
        if request:
            return self._teacher_forcer.in_view(request, row, writes=self._writes(request))
        return self._teacher_forcer.as_logged(row, memory)

    def prompt_tokens(self, view: View, memory: Any = None) -> Sequence[int]:
        fitting = self._chat.fit(Request(view=view, agent="", memory=memory), 0)
        return fitting.tokens if fitting else self._chat.prompt(view, memory).tokens[-int(self._chat.limit) :]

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

    @property
    def samples_exactly(self) -> bool:
        """Whether the sampler's log-probabilities are the trainable model's own, up to rounding."""
        return True

    def set_sampler_weights(self, version: int) -> None:
        """Give the sampler the present weights, which have had `version` updates."""
        self._forget_if_changed()

    @contextmanager
    def using_sampler(self, *, enabled: bool = True) -> Iterator[None]:
        """Inside, `act` uses the policy's sampler, or if that is not `enabled` the trainable model's own weights."""
        yield

    def encode_actions(self, steps: Steps) -> Steps:
        """Rows of choose mode, with the `tokens` of their `action`, which may be any legal one.

        The other columns that have an entry for each token are dropped, as they were about the sampled action.
        """
        if self.mode != "choose" or "legal" not in steps or steps.arrow["legal"].null_count:
            raise SparringError("Only a model in choose mode, in a game that lists its actions, can score them all.")
        rows = steps.arrow.select(["legal", "action"]).to_pylist()
        tokens = [
            self._chooser.choices(tuple(row["legal"])).sequences[row["legal"].index(row["action"])] for row in rows
        ]
        per_token = [name for name in steps.arrow.column_names if name.startswith(("token_", "ref_token_"))]
        return steps.without(*per_token, "forced_tokens").with_columns({"tokens": tokens})

    @contextmanager
    def learning(self) -> Iterator[None]:
        self._forget(learning=True)  # also what evaluation left behind, which must not shape a training batch
        try:
            yield
        finally:
            self._forget()

    def score(self, steps: Steps, *, entropy: bool = True) -> Iterator[Scores]:
        return (Scores(positions, *scores) for positions, scores in self._scores(steps, entropy=entropy))

    def soft_values(self, steps: Steps) -> Iterator[tuple[Ints, Tensor]]:
        return self._scores(steps, values=True)

    def score_here(self, replies: Sequence[Reply], **what: bool) -> Iterator[Part]:
        return score_replies(self._engine, replies, self.temperature, **what)

    @contextmanager
    def scoring_with(self, score: Callable[..., Iterator[Part]]) -> Iterator[None]:
        """Inside, this takes the place of `score_here`."""
        self._score_elsewhere = score
        try:
            yield
        finally:
            self._score_elsewhere = None

    def blueprint(self) -> dict[str, Any]:
        """The table that builds its like in another process, on that one's own device."""
        network = self._model.network
        like = {"kind": "hf", "device": network.device.type, "dtype": str(network.dtype).removeprefix("torch.")}
        return registry.describe("policy", self) | like

    def open_positions(self, steps: Steps) -> NDArray[np.bool_]:
        case, replies = self._distinct(steps)
        masks = [np.isin(np.arange(len(reply.tokens)), reply.open_positions()) for reply in replies]
        return np.concatenate([masks[index] for index in case])

    def forget(self) -> None:
        self._forget()

    def save(self, folder: Path) -> dict[str, Any]:
        self._model.save(folder)
        settings = registry.describe("policy", self)
        return {key: value for key, value in settings.items() if key != "revision"} | {"model": ".", "device": "auto"}

    def _distinct(self, steps: Steps) -> tuple[Ints, list[Reply]]:
        """Identical rows share one reply."""
        optional = ["forced_tokens", *(["legal"] if self.mode == "choose" else [])]
        columns = ["prompt_tokens", "tokens", *(name for name in optional if name in steps)]
        case = steps.ids(*columns)
        return case, [self._reply(**row) for row in steps.arrow.select(columns).take(first_rows(case)).to_pylist()]

    def _scores(self, steps: Steps, **what: bool) -> Iterator[tuple[Ints, Tensor]]:
        self._forget_if_changed()
        case, replies = self._distinct(steps)
        sizes = np.array([len(reply.tokens) for reply in replies])
        owner = np.repeat(case, sizes[case])  # [positions]: the reply that each belongs to
        offset = np.arange(len(owner)) - np.repeat(np.cumsum(sizes[case]) - sizes[case], sizes[case])
        for indices, scores in (self._score_elsewhere or self.score_here)(replies, **what):
            start = np.full(len(replies), -1)
            start[indices] = np.cumsum(sizes[indices]) - sizes[indices]
            positions = np.flatnonzero(start[owner] >= 0)
            source = torch.from_numpy(start[owner[positions]] + offset[positions]).to(scores.device)
            yield positions, scores.index_select(1, source)

    def _writes(self, request: Request) -> bool:
        return self.mode == "reason" or request.view.actions is None

    def _reply(
        self,
        prompt_tokens: list[int],
        tokens: list[int],
        legal: list[str] | None = None,
        forced_tokens: list[int] | None = None,
    ) -> Reply:
        choices = self._chooser.choices(tuple(legal)) if legal else None
        return Reply(tuple(prompt_tokens), tuple(tokens), choices, tuple(forced_tokens or ()))

    def _find_weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self._model.network.named_parameters() if weight.requires_grad}

    def _weights_version(self) -> int:
        return sum(weight._version for weight in self._weights.values())  # torch counts changes in place

    def _forget_if_changed(self) -> None:
        if self._version != self._weights_version():
            self._forget()

    def _forget(self, *, learning: bool = False) -> None:
        self._chooser.forget()
        self._engine.reset(learning=learning)
        self._version = self._weights_version()
