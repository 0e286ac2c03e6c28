"""What the plain and the tuned path both offer."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from sparring.policies.lm.chat import Choices, Tokens
from sparring.policies.lm.sampling import Sample, Sampler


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
    def forward(self, contexts: Sequence[Context], *, sampling: bool = False) -> Iterator[Features]:
        """Run distinct contexts in parts that fit the token budget. With `sampling`, work may be kept."""

    def generate(self, samples: Sequence[Sample], sampler: Sampler) -> None:
        """Write a reply into each sample. An inference server could take over this method alone."""

    def reset(self, *, learning: bool = False) -> None:
        """Forget all that depends on the trainable weights. With `learning`, a gradient will be asked for."""
