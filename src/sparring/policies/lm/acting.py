"""A language model's two ways to decide: choosing among the listed actions, and writing freely."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from math import exp, isnan
from typing import Any

import numpy as np
import torch

from sparring.core.errors import SparringError
from sparring.policies.base import Decision, Request
from sparring.policies.chat.renderer import Chat, Choices, Prompt
from sparring.policies.distribution import Menu, legal_actions
from sparring.policies.lm.engines.base import Engine, Sample, Sampler
from sparring.policies.lm.logprobs import Reply, score_replies

_MENUS_KEPT = 16_384


class Chooser:
    """Weighs the actions of each distinct prompt once, until it is told to `forget`."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._menus: dict[Hashable, Menu] = {}
        self.choices = lru_cache(_MENUS_KEPT)(lambda legal: Choices(legal, chat))

    def forget(self) -> None:
        self._menus.clear()

    @torch.no_grad()
    def menus(self, engine: Engine, requests: Sequence[Request], temperature: float) -> list[Menu]:
        if len(self._menus) > _MENUS_KEPT:
            self.forget()
        keys = [(request.view, request.memory, temperature) for request in requests]
        asked, replies = [], []
        for key, request in dict(zip(keys, requests, strict=True)).items():
            if key not in self._menus:
                choices = self.choices(legal_actions(request.view))
                if prompt := self._chat.fit(request, max(map(len, choices.sequences))):
                    asked.append((key, request, prompt))
                    replies += [Reply(prompt.tokens, tokens, choices) for tokens in choices.sequences]
                else:
                    self._menus[key] = Menu([1.0], [self._chat.full])
        samples = _as_if_sampled(engine, replies, temperature)
        for key, request, prompt in asked:
            actions = legal_actions(request.view)
            decisions = [decision(self._chat, request, prompt, next(samples), action, action) for action in actions]
            odds = np.array([exp(choice.columns["logprob"]) for choice in decisions])
            self._menus[key] = Menu((odds / odds.sum()).tolist(), decisions)
        return [self._menus[key] for key in keys]


@torch.no_grad()
def write(
    engine: Engine, chat: Chat, sampler: Sampler, requests: Sequence[Request], thinking_budget: int | None
) -> list[Decision]:
    """A reply that the token limit cuts is an invalid action, whatever it has said so far."""
    prompts = [chat.fit(request, len(request.prefix) + sampler.max_new_tokens) for request in requests]
    asked = {
        Sample((*prompt.tokens, *request.prefix), request.seed, goes_on=chat.remembers(request.view)): (request, prompt)
        for request, prompt in zip(requests, prompts, strict=True)
        if prompt
    }

    def stop_thinking(sample: Sample) -> Sequence[int]:
        request, prompt = asked[sample]
        written = [*request.prefix, *sample.tokens]
        if thinking_budget is None or len(written) < thinking_budget:
            return ()
        thought = prompt.thinking(chat.tokenizer.decode(written))
        return chat.end_of_thinking(thought) if thought else ()

    def read(sample: Sample, request: Request, prompt: Prompt) -> Decision:
        written = [*request.prefix, *sample.tokens]
        if len(written) > sampler.max_new_tokens:  # the prefix counts too
            sample.finish_reason = "length"
        said = chat.said(written[: sampler.max_new_tokens], sample.finish_reason)
        move, reasoning = chat.read(text := chat.tokenizer.decode(said), request.view, prompt)
        action = move if sample.finish_reason == "stop" else None
        forced = {} if thinking_budget is None else {"forced_tokens": list(sample.forced)}
        return decision(chat, request, prompt, sample, action, text, said, reasoning=reasoning, **forced)

    if asked:
        engine.generate(list(asked), replace(sampler, stop_thinking=stop_thinking))
    decisions = (read(sample, *rest) for sample, rest in asked.items())
    return [next(decisions) if prompt else chat.full for prompt in prompts]


def decision(
    chat: Chat,
    request: Request,
    prompt: Prompt,
    sample: Sample,
    action: str | None,
    text: str,
    said: Sequence[int] | None = None,
    **more: Any,
) -> Decision:
    """`said` are the tokens of `text`, where those are not just the sample's own."""
    if isnan(logprob := sum(sample.logprobs)):
        raise SparringError("The model gave probabilities that are not numbers.")
    columns = {
        "legal": request.view.actions,
        "logprob": logprob,
        "entropy": sum(sample.entropies),
        "messages": prompt.messages,
        "response": text,
        **more,
        "finish_reason": sample.finish_reason,
        "prompt_tokens": sample.prompt,
        "tokens": sample.tokens,
        "token_logprobs": sample.logprobs,
        "token_entropies": sample.entropies,
    }
    if not chat.remembers(request.view):
        return Decision(action, columns=columns)
    said = chat.said(sample.tokens, sample.finish_reason) if said is None else said
    return Decision(action, columns=columns, memory=chat.after(prompt, text, said, valid=action is not None))


def _as_if_sampled(engine: Engine, replies: Sequence[Reply], temperature: float) -> Iterator[Sample]:
    scored: dict[int, list[list[float]]] = {}
    for indices, scores in score_replies(engine, replies, temperature, sampling=True):
        parts = scores.cpu().split([len(replies[index].tokens) for index in indices], 1)
        scored |= {index: part.tolist() for index, part in zip(indices, parts, strict=True)}
    return (Sample(r.prompt, 0, list(r.tokens), scored[i][0], scored[i][1], "stop") for i, r in enumerate(replies))
