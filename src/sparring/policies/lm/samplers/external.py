"""Any other sampler, such as a server's client: its answers are checked, and the rest is built on its three methods."""

import asyncio
import inspect
from collections.abc import Coroutine, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, TypeVar

import torch

from sparring.core.errors import SparringError
from sparring.core.event_loops import BackgroundLoop, result_of
from sparring.core.seeding import derive
from sparring.core.user_code import user_code
from sparring.games.base import is_finite
from sparring.policies.chat.renderer import Choices, Tokens
from sparring.policies.lm.engines.base import Sample, TokenSampler
from sparring.policies.lm.samplers.base import Completion, Sampler, SamplingParams, Weights
from sparring.policies.softmax import log_distribution

Result = TypeVar("Result")
LOOP = BackgroundLoop("sampler")
_ROUNDING = 1e-3  # by which a log-probability may be above 0
_METHODS = {
    "generate": "async def generate(self, prompt, params)",
    "logprobs": "async def logprobs(self, prompt, continuations)",
    "set_weights": "def set_weights(self, weights, version)",
}


class ExternalSampler:
    """Gives any `Sampler` what the local one does natively: batches, a thinking budget, and scores among choices."""

    def __init__(self, sampler: Sampler, vocab_size: int) -> None:
        self._sampler, self._name = sampler, f"The sampler {type(sampler).__name__}"
        self._vocab_size = vocab_size
        missing = [f"`{line}`" for name, line in _METHODS.items() if not _has_method(sampler, name)]
        if missing:
            raise SparringError(f"{self._name} lacks {' and '.join(missing)}.")

    def generate_batch(self, samples: Sequence[Sample], sampler: TokenSampler) -> list[Completion]:
        return _concurrently([self._complete(sample, sampler) for sample in samples])

    def score_choices(self, asked: Sequence[tuple[Tokens, Choices]], temperature: float) -> list[Completion]:
        """Each prompt's choices in turn, renormalised at each fork among the tokens that may follow."""
        scored = _concurrently([self._score(prompt, choices, temperature) for prompt, choices in asked])
        return [completion for completions in scored for completion in completions]

    def set_weights(self, weights: Weights, version: int) -> None:
        with user_code(self._name):
            self._sampler.set_weights(weights, version)

    async def _complete(self, sample: Sample, sampler: TokenSampler) -> Completion:
        """With a thinking budget: sample up to it, close any thought that is open there, and sample the rest."""
        prompt, budget = sample.prompt, sample.budget
        params = SamplingParams(
            max_tokens=sampler.max_new_tokens,
            temperature=sampler.temperature,
            seed=sample.seed,
            stop_token_ids=sampler.ends,
            cache_prompt=sample.cache,
        )
        if budget is None:
            return await self._generate(prompt, params)
        first = min(max(budget.tokens, 1), params.max_tokens)
        reply = await self._generate(prompt, replace(params, max_tokens=first))
        if not budget.forced_after(reply.tokens):
            reply = await self._continued(reply, prompt, params)  # in which a thought may yet open
        last = len(reply.tokens) - 1 if reply.finish_reason == "stop" else len(reply.tokens)
        for position in range(last + 1):
            if closing := budget.forced_after(reply.tokens[:position])[: params.max_tokens - position]:
                certain = [0.0] * len(closing)
                forced = replace(reply, tokens=closing, logprobs=certain, entropies=certain, finish_reason="length")
                reply = await self._continued(_spliced(reply, position, forced), prompt, params)
                return replace(reply, forced=range(position, position + len(closing)))
        return reply

    async def _score(self, prompt: Tokens, choices: Choices, temperature: float) -> list[Completion]:
        with user_code(self._name):
            scored = list(await self._sampler.logprobs(prompt, choices.sequences))
        scored = [self._checked(completion, "logprobs") for completion in scored]
        if [tuple(completion.tokens) for completion in scored] != list(choices.sequences):
            raise SparringError(f"{self._name} must return from `logprobs` each continuation's own tokens, in order.")
        raw = {
            tokens[: position + 1]: logprob
            for tokens, completion in zip(choices.sequences, scored, strict=True)
            for position, logprob in enumerate(completion.logprobs)
        }
        logprobs: dict[Tokens, float] = {}  # by the tokens up to and including one
        entropies: dict[Tokens, float] = {}  # by those before it
        for prefix, options in choices.forks.items():
            paths = [(*prefix, token) for token in options]
            fork = log_distribution(torch.tensor([raw[path] for path in paths], dtype=torch.float64), temperature)
            logprobs.update(zip(paths, fork.tolist(), strict=True))
            entropies[prefix] = torch.special.entr(fork.exp()).sum().item()
        return [
            Completion(
                tokens=tokens,
                logprobs=[logprobs.get(tokens[: position + 1], 0.0) for position in range(len(tokens))],
                entropies=[entropies.get(tokens[:position], 0.0) for position in range(len(tokens))],
                version=min(completion.version for completion in scored),
            )
            for tokens in choices.sequences
        ]

    async def _generate(self, prompt: Tokens, params: SamplingParams) -> Completion:
        with user_code(self._name):
            reply = await self._sampler.generate(prompt, params)
        reply = self._checked(reply, "generate")
        size = len(reply.tokens)
        stops = [position for position, token in enumerate(reply.tokens) if token in params.stop_token_ids]
        stopped = reply.finish_reason == "stop" and stops == [size - 1] and size <= params.max_tokens
        cut = reply.finish_reason == "length" and not stops and size == params.max_tokens
        if not (stopped or cut):
            raise SparringError(
                f"{self._name} returned {size} tokens with the finish_reason {reply.finish_reason!r}. A reply must end "
                f"with its first stop token ('stop'), or else have max_tokens = {params.max_tokens} tokens ('length')."
            )
        return reply

    async def _continued(self, start: Completion, prompt: Tokens, params: SamplingParams) -> Completion:
        room = params.max_tokens - len(start.tokens)
        if start.finish_reason == "stop" or not room:
            return start
        params = replace(params, max_tokens=room, seed=derive(params.seed, "continued", len(start.tokens)))
        rest = await self._generate((*prompt, *start.tokens), params)
        return _spliced(start, len(start.tokens), rest)

    def _checked(self, answer: Completion, method: str) -> Completion:
        """The answer with plain numbers in place of any arrays or tensors."""
        if not isinstance(answer, Completion):
            raise SparringError(f"{self._name} returned a {type(answer).__name__} from `{method}`, not a Completion.")
        for name, values in (("logprobs", answer.logprobs), ("entropies", answer.entropies)):
            if values is not None and len(values) != len(answer.tokens):
                raise SparringError(f"{self._name} returned {len(values)} {name} for {len(answer.tokens)} tokens.")
        if not isinstance(answer.version, Integral):
            raise SparringError(f"{self._name} returned the version {answer.version!r}. Give that of `set_weights`.")
        for logprob in answer.logprobs:
            if not (is_finite(logprob) and logprob <= _ROUNDING):
                raise SparringError(f"{self._name} returned the logprob {logprob}. Each must be finite, and 0 or less.")
        entropies = None if answer.entropies is None else list(map(float, answer.entropies))
        tokens, logprobs = list(map(int, answer.tokens)), list(map(float, answer.logprobs))
        for token in tokens:
            if not 0 <= token < self._vocab_size:
                raise SparringError(
                    f"{self._name} returned the token {token}, and the model has {self._vocab_size:,} tokens. "
                    "It must serve the policy's own model."
                )
        return replace(answer, tokens=tokens, logprobs=logprobs, entropies=entropies)


def _concurrently(calls: Sequence[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Run the calls on a background event loop. An error or Ctrl-C cancels them all."""

    async def run_all() -> list[Result]:
        tasks = [asyncio.create_task(call) for call in calls]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    with LOOP.tasks() as start:
        return result_of(start(run_all()))


def _has_method(sampler: Any, name: str) -> bool:
    method = getattr(sampler, name, None)
    return callable(method) and inspect.iscoroutinefunction(method) == _METHODS[name].startswith("async")


def _spliced(start: Completion, position: int, rest: Completion) -> Completion:
    """The tokens of `start` up to this position, and then those of `rest`."""
    return Completion(
        tokens=[*start.tokens[:position], *rest.tokens],
        logprobs=[*start.logprobs[:position], *rest.logprobs],
        entropies=[*start.entropies[:position], *rest.entropies] if start.entropies and rest.entropies else None,
        finish_reason=rest.finish_reason,
        version=min(start.version, rest.version),
    )
