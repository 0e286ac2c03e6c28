"""From requests to decisions through a sampler: choosing among the listed actions, or generating freely."""

from bisect import bisect_left
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from math import exp, isnan
from typing import Any

import numpy as np

from sparring.core.errors import SparringError
from sparring.policies.base import STOP_SEQUENCE, Decision, Request
from sparring.policies.chat.conversation import Chat, ChatPrompt
from sparring.policies.chat.parsers import split_reasoning
from sparring.policies.chat.renderer import Tokens
from sparring.policies.distribution import Menu, legal_actions
from sparring.policies.lm.engines.base import Sample, ThinkingBudget, TokenSampler
from sparring.policies.lm.samplers.base import Completion
from sparring.policies.lm.samplers.external import ExternalSampler
from sparring.policies.lm.samplers.local import LocalSampler
from sparring.policies.lm.spelling import Speller

_DISTRIBUTIONS_KEPT = 16_384


class Actor:
    """Renders each request, asks the sampler about all of them at once, and reads its completions.

    With `versioned`, the local sampler's rows get their `policy_version` here, as those of any other sampler do.
    """

    def __init__(self, chat: Chat, sampler: LocalSampler | ExternalSampler, *, versioned: bool = False) -> None:
        self._chat, self._renderer, self.sampler = chat, chat.renderer, sampler
        self._distributions: dict[Hashable, Menu] = {}
        self._speller = Speller(chat.renderer.tokenizer)
        self._knows_version = versioned or isinstance(sampler, ExternalSampler)  # or else the source stamps the rows

    def forget(self) -> None:
        self._distributions.clear()

    def distributions(self, requests: Sequence[Request], temperature: float) -> list[Menu]:
        """The distribution over each request's legal actions. A distinct prompt is scored once, until `forget`."""
        if len(self._distributions) > _DISTRIBUTIONS_KEPT:
            self.forget()
        keys = [(request.view, request.memory, temperature) for request in requests]
        asked: dict[Hashable, tuple[Request, ChatPrompt]] = {}
        to_score = []
        for key, request in dict(zip(keys, requests, strict=True)).items():
            if key in self._distributions:
                continue
            choices = self._renderer.choices(legal_actions(request.view))
            if prompt := self._chat.fit(request, choices.longest):
                asked[key] = request, prompt
                to_score.append((prompt.tokens, choices))
            else:
                self._distributions[key] = Menu([1.0], [self._chat.full])
        scored = iter(self.sampler.score_choices(to_score, temperature) if to_score else ())
        for asked_key, (request, prompt) in asked.items():
            decisions = [self._chosen(request, prompt, action, next(scored)) for action in legal_actions(request.view)]
            odds = np.array([exp(decision.columns["logprob"]) for decision in decisions])
            self._distributions[asked_key] = Menu((odds / odds.sum()).tolist(), decisions)
        return [self._distributions[key] for key in keys]

    def generate(self, requests: Sequence[Request], sampler: TokenSampler, budget: int | None) -> list[Decision]:
        """A freely generated reply to each request, with a thinking budget of so many tokens."""
        chat, most = self._chat, sampler.max_new_tokens
        asked = [(request, chat.fit(request, len(request.prefix) + _limit(request, most))) for request in requests]
        samples = [self._sample(request, prompt, budget) for request, prompt in asked if prompt]
        completions = iter(self.sampler.generate_batch(samples, sampler) if samples else ())
        return [
            self._generated(request, prompt, next(completions), most, budget) if prompt else chat.full
            for request, prompt in asked
        ]

    def _sample(self, request: Request, prompt: ChatPrompt, budget: int | None) -> Sample:
        def closing(tokens: Sequence[int]) -> Tokens:
            thought = prompt.thinking(self._renderer.tokenizer.decode([*request.prefix, *tokens]))
            return self._renderer.end_of_thinking(thought) if thought else ()

        def suffices(tokens: Sequence[int]) -> bool:
            return len(tokens) == options.max_tokens or self._before_stop(request, prompt, tokens) is not None

        options = request.options
        return Sample(
            (*prompt.tokens, *request.prefix),
            request.seed,
            cache=self._chat.remembers(request.view),
            budget=None if budget is None else ThinkingBudget(budget - len(request.prefix), closing),
            suffices=suffices if options.max_tokens or options.stop else None,
        )

    def _before_stop(self, request: Request, prompt: ChatPrompt, tokens: Sequence[int]) -> str | None:
        """The text before the request's first stop text, or None if it has none. One in a thought does not count."""
        if not request.options.stop:
            return None
        text = self._renderer.tokenizer.decode(tokens)
        _, answer = split_reasoning(prompt.opening + text)
        begins = max(len(text) - len(answer or ""), 0)
        places = [text.index(stop, begins) for stop in request.options.stop if stop in text[begins:]]
        return text[: min(places)] if places else None

    def _chosen(self, request: Request, prompt: ChatPrompt, action: str, completion: Completion) -> Decision:
        more: dict[str, Any] = {"token_texts": self._speller.texts(completion.tokens)}
        if self._knows_version:
            more["policy_version"] = completion.version
        return make_decision(self._chat, request, prompt, completion, action, action, **more)

    def _generated(
        self, request: Request, prompt: ChatPrompt, completion: Completion, most: int, budget: int | None
    ) -> Decision:
        """A reply that the token limit cuts is an invalid action, whatever it has said so far."""
        prefix, limit = tuple(request.prefix), _limit(request, most)
        before_stop = partial(self._before_stop, request, prompt)
        completion = _first(completion, limit)
        if before_stop(completion.tokens) is not None:  # only the local sampler has ended there by itself
            drawn = completion.tokens
            needed = bisect_left(range(len(drawn)), True, key=lambda size: before_stop(drawn[:size]) is not None)
            completion = _first(completion, needed)
        tokens = [*prefix, *completion.tokens]
        if len(tokens) > limit:  # the prefix counts too
            completion = replace(completion, finish_reason="length")
        content = self._renderer.without_ending(tokens[:limit], completion.finish_reason)
        text, stopped = self._renderer.tokenizer.decode(content), before_stop(content)
        answer = self._chat.read(text if stopped is None else stopped, request.view, prompt)
        action = answer.action if completion.finish_reason == "stop" or stopped is not None else None
        more: dict[str, Any] = {"reasoning": answer.reasoning, "token_texts": self._speller.texts(completion.tokens)}
        if self._knows_version:
            more["policy_version"] = completion.version
        if budget is not None:
            more["forced_tokens"] = list(completion.forced)
        decision = make_decision(self._chat, request, prompt, completion, action, text, content, prefix, **more)
        if stopped is None:
            return decision
        # The tokens of the stop text were drawn, so they are learnt from. But the conversation goes on without them.
        memory = self._chat.after(prompt, stopped, self._renderer.encode_reply(stopped), valid=action is not None)
        return Decision(action, columns={**decision.columns, "finish_reason": STOP_SEQUENCE}, memory=memory)


def _limit(request: Request, most: int) -> int:
    return min(request.options.max_tokens or most, most)


def _first(completion: Completion, size: int) -> Completion:
    """The completion, cut after so many tokens."""
    if len(completion.tokens) <= size:
        return completion
    return replace(
        completion,
        tokens=completion.tokens[:size],
        logprobs=completion.logprobs[:size],
        entropies=completion.entropies and completion.entropies[:size],
        forced=[position for position in completion.forced if position < size],
        finish_reason="length",
    )


def make_decision(
    chat: Chat,
    request: Request,
    prompt: ChatPrompt,
    completion: Completion,
    action: str | None,
    text: str,
    content: Tokens | None = None,
    prefix: Tokens = (),
    **more: Any,
) -> Decision:
    """A completion as a decision, with its row's columns and the agent's new memory.

    A `prefix` lies between the prompt and the completion. `content` is then all the tokens of `text`.
    """
    finish_reason = completion.finish_reason or "stop"  # a choice, which is only scored, is whole
    logprob, entropies = sum(completion.logprobs), completion.entropies
    if isnan(logprob):
        raise SparringError("The model gave probabilities that are not numbers.")
    columns = {
        "legal": request.view.actions,
        "logprob": logprob,
        "entropy": None if entropies is None else sum(entropies),
        "messages": prompt.messages,
        "response": text,
        **more,
        "finish_reason": finish_reason,
        "prompt_tokens": prompt.tokens + prefix,
        "tokens": list(completion.tokens),
        "token_logprobs": list(completion.logprobs),
    }
    if entropies is None:
        del columns["entropy"]
    else:
        columns["token_entropies"] = list(entropies)
    if not chat.remembers(request.view):
        return Decision(action, columns=columns)
    if content is None:
        content = chat.renderer.without_ending(completion.tokens, finish_reason)
    return Decision(action, columns=columns, memory=chat.after(prompt, text, content, valid=action is not None))
