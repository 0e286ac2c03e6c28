"""Drawing tokens. Each reply has its own seed, so it does not depend on what it is batched with."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sparring.policies.lm.chat import Tokens
from sparring.policies.softmax import log_distribution, logprob_and_entropy
from sparring.seeds import uniform


@dataclass(eq=False)
class Sample:
    """A reply in the making.

    Attributes:
        goes_on: A later prompt may begin with it.
        forced: By position, the tokens that are put in and not drawn. Each has probability 1.
    """

    prompt: Tokens
    seed: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    finish_reason: str | None = None
    goes_on: bool = False
    forced: dict[int, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Sampler:
    """Plain sampling at one temperature: no top-k, top-p or penalty, which training could not match.

    `stop_thinking` gives the tokens that a sample must go on with, once its thought has used up its budget.
    """

    temperature: float
    max_new_tokens: int
    ends: Collection[int]
    stop_thinking: Callable[[Sample], Sequence[int]] = lambda sample: ()

    def extend(self, samples: Sequence[Sample], logits: Tensor) -> None:
        """Add one token to each sample, from its row of `logits`."""
        log_probs = log_distribution(logits, self.temperature)
        totals = log_probs.exp().cumsum(-1)
        draws = totals.new_tensor([1 - uniform(sample.seed, len(sample.tokens)) for sample in samples])
        tokens = torch.searchsorted(totals, draws[:, None] * totals[:, -1:])[:, 0].clamp(max=totals.shape[1] - 1)
        logprobs, entropies = logprob_and_entropy(log_probs, tokens).tolist()
        for sample, token, logprob, entropy in zip(samples, tokens.tolist(), logprobs, entropies, strict=True):
            position = len(sample.tokens)
            if not sample.forced:
                sample.forced = dict(enumerate(self.stop_thinking(sample), position))
            if position in sample.forced:
                token, logprob, entropy = sample.forced[position], 0.0, 0.0
            sample.tokens.append(token)
            sample.logprobs.append(logprob)
            sample.entropies.append(entropy)
            if token in self.ends:
                sample.finish_reason = "stop"
            elif len(sample.tokens) == self.max_new_tokens:
                sample.finish_reason = "length"
