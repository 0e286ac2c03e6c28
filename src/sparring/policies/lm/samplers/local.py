"""The in-process sampler, which runs whole batches on the trainable model's own engine."""

from collections.abc import Sequence

import torch

from sparring.core.interruption import check_interrupted
from sparring.policies.chat.renderer import Choices, Tokens
from sparring.policies.lm.engines.base import Sample, TokenSampler
from sparring.policies.lm.logprobs import Reply, score_replies
from sparring.policies.lm.samplers.base import Completion, SamplingParams, Weights
from sparring.policies.lm.trainable import TrainableLM


class LocalSampler:
    """Samples in this process, from the very weights that are being trained.

    It is a `Sampler`, but a policy hands it whole batches. So they, and with them the rounding, are the same in every
    run. Until `reset` it keeps its KV cache, and the autograd graph if it was asked to.
    """

    def __init__(self, trainable: TrainableLM) -> None:
        self._model = trainable
        self._version = 0

    async def generate(self, prompt: Tokens, params: SamplingParams) -> Completion:
        sampler = TokenSampler(params.temperature, params.max_tokens, params.stop_token_ids)
        [completion] = self.generate_batch([Sample(prompt, params.seed, cache=params.cache_prompt)], sampler)
        return completion

    async def logprobs(self, prompt: Tokens, continuations: Sequence[Tokens]) -> list[Completion]:
        return self.score_batch([(prompt, tokens) for tokens in continuations])

    def set_weights(self, weights: Weights, version: int) -> None:
        """It shares the weights, so there is nothing to copy."""
        self._version = version

    def reset(self, *, keep_graph: bool = False) -> None:
        """Drop all that was computed. With `keep_graph` the next gradient reuses the forward passes of sampling."""
        self._model.engine.reset(learning=keep_graph)

    @torch.no_grad()
    def generate_batch(self, samples: Sequence[Sample], sampler: TokenSampler) -> list[Completion]:
        self._model.engine.generate(samples, sampler)
        return [
            Completion(
                tokens=sample.tokens,
                logprobs=sample.logprobs,
                entropies=sample.entropies,
                finish_reason=sample.finish_reason,
                forced=[position for position in sample.forced if position < len(sample.tokens)],
                version=self._version,
            )
            for sample in samples
        ]

    def score_batch(self, asked: Sequence[tuple[Tokens, Tokens]], temperature: float = 1.0) -> list[Completion]:
        """Each prompt's continuation, over the whole vocabulary."""
        return self._score([Reply(prompt, tokens) for prompt, tokens in asked], temperature, keep=False)

    def score_choices(self, asked: Sequence[tuple[Tokens, Choices]], temperature: float) -> list[Completion]:
        """Each prompt's choices in turn, renormalised at each fork. Only their rows of the output head are used."""
        replies = [Reply(prompt, tokens, choices) for prompt, choices in asked for tokens in choices.sequences]
        return self._score(replies, temperature, keep=True)

    @torch.no_grad()
    def _score(self, replies: list[Reply], temperature: float, *, keep: bool) -> list[Completion]:
        """With `keep` the engine may keep its work, for later turns and for the update."""
        scored = {}
        for indices, scores in score_replies(self._model.engine, replies, temperature, sampling=keep):
            check_interrupted()
            parts = scores.cpu().split([len(replies[index].tokens) for index in indices], 1)
            for index, part in zip(indices, parts, strict=True):
                logprobs, entropies = part.tolist()
                tokens = replies[index].tokens
                scored[index] = Completion(tokens=tokens, logprobs=logprobs, entropies=entropies, version=self._version)
        return [scored[index] for index in range(len(replies))]
