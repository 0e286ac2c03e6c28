"""What both engines offer: forward passes and generation. Also how a token is drawn from logits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from sparring.core.interruption import check_interrupted
from sparring.core.seeding import uniform
from sparring.policies.chat.renderer import Choices, Tokens
from sparring.policies.softmax import log_distribution


class ThinkingBudget(NamedTuple):
    """Ends a thought that is open after `tokens` tokens of a reply, or that opens later.

    `closing(reply)` gives the tokens that end the thought which is open in a reply, or none.
    """

    tokens: int
    closing: Callable[[Sequence[int]], Tokens]

    def forced_after(self, reply: Sequence[int]) -> Tokens:
        return self.closing(reply) if len(reply) >= self.tokens else ()


@dataclass(eq=False)
class Sample:
    """A reply that is being generated. It has its own seed, so it does not depend on what it is batched with.

    Attributes:
        cache: Keep its keys and values, as a later prompt may begin with it.
        budget: It closes at most one thought.
        forced: By position, the tokens that are put in and not drawn. Each has probability 1.
        suffices: Whether these tokens are all that will be used, so that the rest need not be drawn.
    """

    prompt: Tokens
    seed: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] | None = None
    cache: bool = False
    budget: ThinkingBudget | None = None
    forced: dict[int, int] = field(default_factory=dict)
    suffices: Callable[[Sequence[int]], bool] | None = None


@dataclass(frozen=True)
class TokenSampler:
    """Draws next tokens at one temperature: no top-k, top-p or penalty, which training could not match."""

    temperature: float
    max_new_tokens: int
    ends: Tokens

    def extend(self, samples: Sequence[Sample], logits: Tensor) -> None:
        """Add one token to each sample, from its row of `logits`."""
        check_interrupted()
        log_probs = log_distribution(logits, self.temperature)
        probs = log_probs.exp()
        totals = probs.cumsum(-1)
        draws = totals.new_tensor([1 - uniform(sample.seed, len(sample.tokens)) for sample in samples])
        tokens = torch.searchsorted(totals, draws[:, None] * totals[:, -1:])[:, 0].clamp(max=totals.shape[1] - 1)
        chosen = log_probs.gather(1, tokens[:, None])[:, 0]
        logprobs, entropies = torch.stack([chosen, -probs.mul_(log_probs).nansum(-1)]).tolist()  # 0 * -inf counts as 0
        for sample, token, logprob, entropy in zip(samples, tokens.tolist(), logprobs, entropies, strict=True):
            position = len(sample.tokens)
            if sample.budget and not sample.forced:
                sample.forced = dict(enumerate(sample.budget.forced_after(sample.tokens), position))
            if position in sample.forced:
                token, logprob, entropy = sample.forced[position], 0.0, 0.0
            sample.tokens.append(token)
            sample.logprobs.append(logprob)
            sample.entropies.append(entropy)
            if token in self.ends:
                sample.finish_reason = "stop"
            elif len(sample.tokens) == self.max_new_tokens or (sample.suffices and sample.suffices(sample.tokens)):
                sample.finish_reason = "length"


class Context(NamedTuple):
    """A prompt and the start of a reply. `choices` is None where the whole vocabulary is allowed."""

    prompt: Tokens
    reply: Tokens
    choices: Choices | None = None

    @property
    def tokens(self) -> Tokens:
        return self.prompt + self.reply


class Features(NamedTuple):
    """The model's output for some contexts."""

    contexts: Sequence[Context]
    rows: Sequence[Sequence[int]]  # rows[i][t]: the row of `values` that predicts token t of reply i
    values: Tensor
    head: nn.Linear | None  # turns values into logits; None if they are logits already


class Engine(Protocol):
    """Runs a model for the local sampler and for training."""

    def forward(self, contexts: Sequence[Context], *, sampling: bool = False) -> Iterator[Features]:
        """Run distinct contexts in parts that fit the token budget. With `sampling`, work may be kept."""

    def generate(self, samples: Sequence[Sample], sampler: TokenSampler) -> None:
        """Generate a reply into each sample."""

    def reset(self, *, learning: bool = False) -> None:
        """Forget all that depends on the trainable weights. With `learning`, a gradient will be asked for."""


def attention_backends(device: torch.device) -> AbstractContextManager[None]:
    """All but cuDNN's, which plans anew for each shape of attention, and ours hardly ever repeat."""
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(backends) if device.type == "cuda" else nullcontext()
