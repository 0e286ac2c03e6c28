"""The sampler interface: token ids in, token ids and log-probabilities out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

from sparring.policies.chat.renderer import Tokens

if TYPE_CHECKING:
    from torch import Tensor

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to sample one reply. Nothing else may shape it: training could not match top-k, top-p or a penalty.

    Attributes:
        max_tokens: The most tokens to generate, at least 1.
        temperature: Divides the logits. 0 takes the likeliest token.
        seed: The source of all randomness in this reply, below 2**63.
        stop_token_ids: Any of these ends the reply, and is its last token.
        cache_prompt: A hint that a later prompt may begin with this one and its reply.
    """

    max_tokens: int
    temperature: float
    seed: int
    stop_token_ids: Tokens
    cache_prompt: bool = False


@dataclass(frozen=True, kw_only=True)
class Completion:
    """The tokens that follow a prompt, with their log-probabilities.

    Attributes:
        tokens: Without the prompt.
        logprobs: One for each token.
        version: Of the weights that gave them, as told to `set_weights`, or 0 before that. If the weights changed
            meanwhile, the oldest.
        finish_reason: `stop` if the last token is a stop token, `length` if `max_tokens` cut the reply, and None
            for tokens that were only scored.
        entropies: Of the distribution at each token, if the sampler knows them.
        forced: The positions of tokens that a thinking budget put in. Your own sampler leaves it empty.
    """

    tokens: Sequence[int]
    logprobs: Sequence[float]
    version: int
    finish_reason: FinishReason | None = None
    entropies: Sequence[float] | None = None
    forced: Sequence[int] = ()


@dataclass(frozen=True, kw_only=True)
class Weights:
    """The weights that are being trained. They change again once `set_weights` returns, so copy or save them.

    Attributes:
        tensors: By their names in the Transformers model. Frozen weights are left out.
        is_adapter: They are a LoRA adapter, and not the model's own weights.
        save: Writes them to a folder, as a PEFT adapter or else as a whole Transformers model.
    """

    tensors: Mapping[str, "Tensor"]
    is_adapter: bool
    save: Callable[[Path], None]


class Sampler(Protocol):
    """Samples from a language model and scores tokens, in this process or on an inference server.

    The calls for one batch of decisions run concurrently, on an event loop that lasts as long as the process. Raise
    `Outage` if the server is down. A class that is named in a recipe gets `model` and `revision` if it asks for them.
    """

    async def generate(self, prompt: Tokens, params: SamplingParams) -> Completion:
        """Sample one reply. Its log-probabilities are those that it was drawn with, after the temperature."""

    async def logprobs(self, prompt: Tokens, continuations: Sequence[Tokens]) -> Sequence[Completion]:
        """Score each continuation's tokens, at temperature 1 over the whole vocabulary."""

    def set_weights(self, weights: Weights, version: int) -> None:
        """Use these weights in all later calls. `version` is the number of updates that they have had.

        With `max_staleness` it is called from another thread than the event loop's, while other calls are in flight.
        """
