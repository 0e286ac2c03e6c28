"""A language model as a policy: a chat renderer, a sampler and a trainable model."""

import copy
import datetime
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY
from math import inf
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.games import View
from sparring.policies.base import Decision, Request, Scores
from sparring.policies.chat.conversation import Chat
from sparring.policies.chat.parsers import DELIMITERS
from sparring.policies.chat.renderer import Renderer
from sparring.policies.chat.template import Template
from sparring.policies.distribution import Menu
from sparring.policies.lm.acting import Actor
from sparring.policies.lm.engines.base import TokenSampler
from sparring.policies.lm.model import Model, choose_device, choose_dtype
from sparring.policies.lm.samplers.base import Weights
from sparring.policies.lm.samplers.external import ExternalSampler
from sparring.policies.lm.samplers.local import LocalSampler
from sparring.policies.lm.teacher_forcing import TeacherForcer
from sparring.policies.lm.trainable import EngineSettings, TrainableLM
from sparring.tables import Steps
from sparring.tables.table import Ints

_Day = Annotated[str, BeforeValidator(lambda day: datetime.date.fromisoformat(str(day)).isoformat())]


@dataclass(config=registry.STRICT, eq=False)
class LanguageModel:
    """A Transformers language model, as in hf:NAME or hf:FOLDER.

    Attributes:
        model: A name on the Hugging Face Hub, or a folder with a model or a PEFT adapter.
        mode: `choose` picks among the legal actions' tokens, so it is never invalid and its probabilities are
            exact. `reason` generates freely, and ends with its action in square brackets. Where a game lists no
            actions, both generate freely.
        temperature: For sampling and training alike. 0 takes the likeliest token, and cannot be trained.
        max_new_tokens: The longest reply that it generates freely. One that is cut there is an invalid action.
        history: Each agent keeps a chat through an episode. In a game that is a conversation it always does.
        keep_reasoning: Earlier replies stay as they were written, also where the chat template would drop their
            thinking. A chat is then always one sequence in training.
        max_context: The most tokens of a prompt and its reply. By default all that the model can take.
        overflow: When they do not fit, `truncate` ends the episode, and `drop-oldest` leaves out early turns.
        thinking_budget: After this many tokens, an open thought is closed for the model.
        template_args: For the chat template, such as {enable_thinking = false}.
        date: For a chat template that writes today's date, as in "2025-01-31". By default the day on which the
            model is loaded, which a run records.
        sampler: What draws the tokens: `local`, in this process; `vllm:URL`; or your own `Sampler`, as in
            `file.py:Class`.
        lora_rank: Of the adapter that training adds. 0 trains the weights themselves.
        lora_alpha: The adapter is scaled by lora_alpha / lora_rank.
        lora_targets: The linear layers to adapt, such as q_proj. By default all of them, and a mixture's experts.
        layers: Train only this many top layers, which lets the rest be cached. 0 trains all.
        token_budget: The most tokens in one forward pass, which bounds the memory of an update. By default 512 on
            a CPU. On a GPU, this and the two other budgets come from its free memory.
        gradient_checkpointing: Run each layer again for the gradient, which saves most of a pass's memory. By
            default only on a GPU, and for a sequence that is longer than `token_budget`.
        kv_budget: The most tokens in the key-value cache while generating, which holds them twice. By default
            16,384 on a CPU.
        trunk_cache_mb: Memory for the layers' outputs that the update reuses. By default 1,024 on a CPU.
        tuned: False turns prefix sharing off, and runs padded rows.
        revision: The base model's branch or commit on the Hub.
        device: By default CUDA if it is there, or else the CPU.
        dtype: By default bfloat16 for an adapter on a GPU that has it, else float32.
    """

    recorded_if_set: ClassVar[tuple[str, ...]] = ("sampler",)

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
    sampler: Any = "local"
    lora_rank: NonNegativeInt = 8
    lora_alpha: PositiveFloat = 16.0
    lora_targets: tuple[str, ...] = ()
    layers: NonNegativeInt = 0
    token_budget: PositiveInt | Literal["auto"] = "auto"
    gradient_checkpointing: bool | Literal["auto"] = "auto"
    kv_budget: PositiveInt | Literal["auto"] = "auto"
    trunk_cache_mb: NonNegativeFloat | Literal["auto"] = "auto"
    tuned: bool = True
    revision: str | None = None
    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"

    def __post_init__(self) -> None:
        device = choose_device(self.device)
        dtype = choose_dtype(self.dtype, device, full_weights=self.lora_rank == 0)
        self._model = Model(self.model, self.revision, device, dtype)
        self.model, self.revision = self._model.source, self._model.revision
        self._build_renderer()
        engine = EngineSettings(
            share_prefixes=self.tuned,
            token_budget=self.token_budget,
            kv_budget=self.kv_budget,
            trunk_cache_mb=self.trunk_cache_mb,
            gradient_checkpointing=self.gradient_checkpointing,
        )
        self._trainable = TrainableLM(self._model, self._renderer, engine, chooses=self.mode == "choose")
        self._changes = self._trainable.changes
        self._build_samplers()

    def _build_renderer(self) -> None:
        tokenizer, stops, arguments = self._model.tokenizer, self._model.stops, self.template_args or {}
        template = Template(tokenizer, arguments, keep_reasoning=self.keep_reasoning, date=self.date, stops=stops)
        self.date, self._ends = template.date, template.ends
        self._renderer = Renderer(template)
        self._chat = Chat(
            self._renderer,
            reason=self.mode == "reason",
            history=self.history,
            limit=min(self.max_context or inf, self._model.max_positions),
            drops=self.overflow == "drop-oldest",
        )
        self._teacher_forcer = TeacherForcer(self._chat, self.max_new_tokens)
        closing = self._renderer.end_of_thinking(template.format.delimiters or DELIMITERS[0])
        if self.thinking_budget and self.thinking_budget + len(closing) >= self.max_new_tokens:
            raise SparringError("thinking_budget leaves no room for an answer. Lower it, or raise max_new_tokens.")

    def _build_samplers(self) -> None:
        """There is always a local one, for exact probabilities and for weights that the other does not have."""
        offered = {"model": self.model, "revision": self.revision, "trainable": self._trainable}
        sampler = registry.build("sampler", self.sampler, **offered, trains_all_weights=self.lora_rank == 0)
        self.local_sampler = LocalSampler(self._trainable)
        self._local_actor = Actor(self._chat, self.local_sampler)
        if isinstance(sampler, LocalSampler):
            self.sampler, self._sampler_actor = "local", self._local_actor
        else:
            self.sampler = sampler
            self._sampler_actor = Actor(self._chat, ExternalSampler(sampler, self._model.vocab_size))
        self._actor = self._sampler_actor  # the one that `act` uses

    # Playing

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        self._forget_if_changed()
        return self.act_through(self._actor, requests)

    def act_through(self, actor: Actor, requests: Sequence[Request]) -> list[Decision]:
        """It only reads the policy's settings, so a replica may call it from another thread."""
        asked = [(request, self._chat.chooses(request.view)) for request in requests]
        listed, free = [r for r, chooses in asked if chooses], [r for r, chooses in asked if not chooses]
        with self._trainable.out_of_memory_explained():
            distributions = iter(actor.distributions(listed, self.temperature))
            replies = iter(self._generate(actor, free))
        return [next(distributions).draw(r.seed, r.prefix) if chooses else next(replies) for r, chooses in asked]

    def _generate(self, actor: Actor, requests: Sequence[Request]) -> list[Decision]:
        """One batch for each temperature that is asked for."""
        temperatures = [self.temperature if r.options.temperature is None else r.options.temperature for r in requests]
        replies = {}
        for temperature in dict.fromkeys(temperatures):
            batch = [request for request, own in zip(requests, temperatures, strict=True) if own == temperature]
            sampler = TokenSampler(temperature, self.max_new_tokens, tuple(self._ends))
            replies[temperature] = iter(actor.generate(batch, sampler, self.thinking_budget))
        return [next(replies[temperature]) for temperature in temperatures]

    def probabilities(self, requests: Sequence[Request]) -> list[Sequence[float]] | None:
        """Each legal action's chance. None where a view does not settle it: in `reason` mode, or with a history."""
        if self.mode == "reason" or self.history:
            return None
        return [menu.probabilities for menu in self.menus(requests)]

    def menus(self, requests: Sequence[Request]) -> list[Menu]:
        self._forget_if_changed()
        menus = self._local_actor.distributions(requests, self.temperature)
        for menu in menus:
            if reason := menu.decisions[0].truncated:
                raise SparringError(reason)
        return menus

    # The renderer

    @property
    def chat(self) -> Chat:
        return self._chat

    @property
    def vocab_size(self) -> int:
        return self._model.vocab_size

    def prompt_tokens(self, view: View, memory: Any = None) -> Sequence[int]:
        fitting = self._chat.fit(Request(view=view, agent="", memory=memory), 0)
        return fitting.tokens if fitting else self._chat.prompt(view, memory).tokens[-int(self._chat.limit) :]

    def follow(self, request: Request, action: str) -> Decision:
        return self._teacher_forcer.in_view(request, {"action": action})

    def repeat(self, request: Request | None, row: Mapping[str, Any], memory: Any) -> Decision:
        return self._teacher_forcer.in_view(request, row) if request else self._teacher_forcer.as_logged(row, memory)

    def encode_actions(self, steps: Steps) -> Steps:
        """Rows of choose mode, with the `tokens` of their `action`, which may be any legal one.

        The other columns that have an entry for each token are dropped, as they were about the sampled action.
        """
        if self.mode != "choose" or "legal" not in steps or steps.arrow["legal"].null_count:
            raise SparringError("Only a model in choose mode, in a game that lists its actions, can score them all.")
        tokens = [
            self._renderer.choices(tuple(row["legal"])).sequences[row["legal"].index(row["action"])]
            for row in steps.arrow.select(["legal", "action"]).to_pylist()
        ]
        per_token = [name for name in steps.arrow.column_names if name.startswith(("token_", "ref_token_"))]
        return steps.without(*per_token, "forced_tokens").with_columns({"tokens": tokens})

    # The sampler

    @property
    def samples_exactly(self) -> bool:
        """Whether the sampler's log-probabilities are the trainable model's own, up to rounding."""
        return self._sampler_actor is self._local_actor

    def set_sampler_weights(self, version: int) -> None:
        """Give the sampler the present weights, which have had `version` updates."""
        weights = Weights(tensors=self.weights(), is_adapter=self._model.has_adapter, save=self._model.save)
        self._sampler_actor.sampler.set_weights(weights, version)
        self._sampler_actor.forget()

    @contextmanager
    def using_sampler(self, *, enabled: bool = True) -> Iterator[None]:
        """Inside, `act` uses the policy's sampler, or if that is not `enabled` the trainable model's own weights.

        Outside, a policy in training uses its own weights, which the sampler may not have yet.
        """
        before, self._actor = self._actor, self._sampler_actor if enabled else self._local_actor
        try:
            yield
        finally:
            self._actor = before

    # The trainable model

    @property
    def trainable(self) -> TrainableLM:
        return self._trainable

    def start_training(self, seed: int, shard: Callable[[TrainableLM, Any], Any] | None = None) -> None:
        """`shard` gets the trainable model and the dtype to compute in. What it returns is kept as `fsdp`."""
        if self.temperature == 0:
            raise SparringError("A policy cannot learn at temperature 0, where it tries nothing new. Use 1.")
        self._trainable.make_trainable(self.lora_rank, self.lora_alpha, self.layers, self.lora_targets, seed)
        if shard:
            self.fsdp = shard(self._trainable, choose_dtype(self.dtype, self._model.device, full_weights=False))
        self._actor = self._local_actor
        self.forget()

    def weights(self) -> dict[str, Tensor]:
        return self._trainable.weights

    @contextmanager
    def learning(self) -> Iterator[None]:
        self.forget(keep_graph=True)  # also what evaluation left behind, which must not shape a training batch
        try:
            with self._trainable.out_of_memory_explained():
                yield
        finally:
            self.forget()

    def score(self, steps: Steps, *, entropy: bool = True) -> Iterator[Scores]:
        self._forget_if_changed()
        for positions, scores in self._trainable.score(steps, self.temperature, entropy=entropy):
            yield Scores(positions, *scores)

    def soft_values(self, steps: Steps) -> Iterator[tuple[Ints, Tensor]]:
        self._forget_if_changed()
        yield from self._trainable.score(steps, self.temperature, values=True)

    def open_positions(self, steps: Steps) -> NDArray[np.bool_]:
        return self._trainable.open_positions(steps)

    def hidden_states(self, steps: Steps, *, layer: int | None, per_token: bool = False) -> tuple[Ints, Any]:
        return self._trainable.hidden_states.of_rows(steps, layer, per_token=per_token)

    def save(self, folder: Path) -> dict[str, Any]:
        """The table names no device and no sampler, so that a checkpoint plays anywhere on its own weights."""
        self._model.save(folder)
        portable = copy.copy(self)
        portable.model, portable.revision, portable.device, portable.sampler = ".", None, "auto", "local"
        return registry.describe("policy", portable)

    def blueprint(self) -> dict[str, Any]:
        """The table that builds its like in another process, on that one's own device."""
        network = self._model.network
        like = {"kind": "hf", "device": network.device.type, "dtype": str(network.dtype).removeprefix("torch.")}
        return registry.describe("policy", self) | like

    def forget(self, *, keep_graph: bool = False) -> None:
        """Drop all that was computed from the weights."""
        self._local_actor.forget()
        self._sampler_actor.forget()
        self.local_sampler.reset(keep_graph=keep_graph)
        self._changes = self._trainable.changes

    def _forget_if_changed(self) -> None:
        if self._changes != self._trainable.changes:
            self.forget()
