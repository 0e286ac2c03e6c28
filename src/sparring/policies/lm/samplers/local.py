"""The in-process sampler, which batches concurrent calls on the trainable model's own engine."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from sparring.policies.chat.renderer import Choices, Tokens
from sparring.policies.lm.engines.base import Sample, TokenSampler
from sparring.policies.lm.logprobs import Reply, score_replies
from sparring.policies.lm.samplers.base import Completion, SamplingParams, ThinkingBudget, Weights
from sparring.policies.lm.trainable import TrainableLM

Result = TypeVar("Result")


@dataclass
class _Batch:
    calls: list[Any] = field(default_factory=list)
    results: Future[list[Any]] = field(default_factory=Future)


class LocalSampler:
    """Samples in this process, from the very weights that are being trained.

    Calls that are made concurrently form one batch, in their order. So the batches, and with them the rounding, are
    the same in every run. Until `reset` it keeps its KV cache, and the autograd graph if it was asked to.
    """

    def __init__(self, trainable: TrainableLM) -> None:
        self._model = trainable
        self._version = 0
        self._open: dict[Hashable, _Batch] = {}

    async def generate(
        self, prompt: Tokens, params: SamplingParams, budget: ThinkingBudget | None = None
    ) -> Completion:
        sample = Sample(prompt, params.seed, cache=params.cache_prompt, force=budget.forced_after if budget else None)
        sampler = TokenSampler(params.temperature, params.max_tokens, params.stop_token_ids)
        return await self._in_batch(sample, self._generate, sampler=sampler)

    async def logprobs(self, prompt: Tokens, continuations: Sequence[Tokens]) -> list[Completion]:
        replies = [Reply(prompt, tokens) for tokens in continuations]
        return await self._in_batch(replies, self._score, temperature=1.0, keep=False)

    async def score_choices(self, prompt: Tokens, choices: Choices, temperature: float) -> list[Completion]:
        """Each choice's log-probabilities, renormalised at each fork. Only their rows of the output head are used."""
        replies = [Reply(prompt, tokens, choices) for tokens in choices.sequences]
        return await self._in_batch(replies, self._score, temperature=temperature, keep=True)

    def set_weights(self, weights: Weights, version: int) -> None:
        """It shares the weights, so there is nothing to copy."""
        self._version = version

    def reset(self, *, keep_graph: bool = False) -> None:
        """Drop all that was computed. With `keep_graph` the next gradient reuses the forward passes of sampling."""
        self._model.engine.reset(learning=keep_graph)

    def gather(self, calls: Sequence[Coroutine[Any, Any, Result]]) -> list[Result]:
        """Run calls of this sampler concurrently, on the caller's thread.

        They wait only for each other, so stepping them in turn takes no event loop. It therefore works where one is
        running, as in Jupyter, and Ctrl-C interrupts the model itself.
        """
        results: dict[int, Result] = {}
        try:
            while len(results) < len(calls):
                for index, call in enumerate(calls):
                    try:
                        if index not in results:
                            call.send(None)
                    except StopIteration as returned:
                        results[index] = returned.value
        finally:
            for call in calls:
                call.close()
        return [results[index] for index in range(len(calls))]

    async def _in_batch(self, call: Any, compute: Callable[..., list[Result]], **settings: Hashable) -> Result:
        """Join the open batch that has these settings. The first call to go on computes it for all."""
        key = tuple(settings.items())
        batch = self._open.setdefault(key, _Batch())
        index = len(batch.calls)
        try:
            batch.calls.append(call)
            await asyncio.sleep(0)  # so that the other concurrent calls join
        finally:
            if self._open.get(key) is batch:
                del self._open[key]
        if not batch.results.done():
            try:
                batch.results.set_result(compute(batch.calls, **settings))
            except Exception as error:
                batch.results.set_exception(error)
        return batch.results.result()[index]

    @torch.no_grad()
    def _generate(self, samples: list[Sample], sampler: TokenSampler) -> list[Completion]:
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

    @torch.no_grad()
    def _score(self, calls: list[list[Reply]], temperature: float, *, keep: bool) -> list[list[Completion]]:
        """With `keep` the engine may keep its work, for later turns and for the update."""
        replies = [reply for call in calls for reply in call]
        scored = {}
        for indices, scores in score_replies(self._model.engine, replies, temperature, sampling=keep):
            parts = scores.cpu().split([len(replies[index].tokens) for index in indices], 1)
            for index, part in zip(indices, parts, strict=True):
                logprobs, entropies = part.tolist()
                tokens = replies[index].tokens
                scored[index] = Completion(tokens=tokens, logprobs=logprobs, entropies=entropies, version=self._version)
        in_order = (scored[index] for index in range(len(replies)))
        return [[next(in_order) for _ in call] for call in calls]
