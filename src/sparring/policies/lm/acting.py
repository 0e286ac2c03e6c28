"""From requests to decisions through a sampler: choosing among the listed actions, or generating freely."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from math import exp, isnan
from typing import Any

import numpy as np

from sparring.core.errors import SparringError
from sparring.policies.base import Decision, Request
from sparring.policies.chat.conversation import Chat, ChatPrompt
from sparring.policies.chat.renderer import Tokens
from sparring.policies.distribution import Menu, legal_actions
from sparring.policies.lm.samplers.base import Completion, SamplingParams, ThinkingBudget
from sparring.policies.lm.samplers.external import ExternalSampler
from sparring.policies.lm.samplers.local import LocalSampler

_DISTRIBUTIONS_KEPT = 16_384


class Actor:
    """Renders each request, asks the sampler about all of them concurrently, and reads its completions."""

    def __init__(self, chat: Chat, sampler: LocalSampler | ExternalSampler) -> None:
        self._chat, self._renderer, self.sampler = chat, chat.renderer, sampler
        self._distributions: dict[Hashable, Menu] = {}

    def forget(self) -> None:
        self._distributions.clear()

    def distributions(self, requests: Sequence[Request], temperature: float) -> list[Menu]:
        """The distribution over each request's legal actions. A distinct prompt is scored once, until `forget`."""
        if len(self._distributions) > _DISTRIBUTIONS_KEPT:
            self.forget()
        keys = [(request.view, request.memory, temperature) for request in requests]
        distinct = dict(zip(keys, requests, strict=True))
        new = {key: request for key, request in distinct.items() if key not in self._distributions}
        calls = [self._distribution(request, temperature) for request in new.values()]
        self._distributions.update(zip(new, self.sampler.gather(calls), strict=True))
        return [self._distributions[key] for key in keys]

    def generate(
        self, requests: Sequence[Request], params: SamplingParams, thinking_budget: int | None
    ) -> list[Decision]:
        """A freely generated reply to each request, which brings its own seed."""
        return self.sampler.gather([self._generate(request, params, thinking_budget) for request in requests])

    async def _distribution(self, request: Request, temperature: float) -> Menu:
        actions = legal_actions(request.view)
        choices = self._renderer.choices(actions)
        prompt = self._chat.fit(request, choices.longest)
        if not prompt:
            return Menu([1.0], [self._chat.full])
        scored = await self.sampler.score_choices(prompt.tokens, choices, temperature)
        decisions = [
            make_decision(self._chat, request, prompt, completion, action, action, **self._version(completion))
            for action, completion in zip(actions, scored, strict=True)
        ]
        odds = np.array([exp(decision.columns["logprob"]) for decision in decisions])
        return Menu((odds / odds.sum()).tolist(), decisions)

    async def _generate(self, request: Request, params: SamplingParams, thinking_budget: int | None) -> Decision:
        """A reply that the token limit cuts is an invalid action, whatever it has said so far."""
        prefix, decode = tuple(request.prefix), self._renderer.tokenizer.decode
        prompt = self._chat.fit(request, len(prefix) + params.max_tokens)
        if not prompt:
            return self._chat.full

        def closing(tokens: Sequence[int]) -> Tokens:
            thought = prompt.thinking(decode([*prefix, *tokens]))
            return self._renderer.end_of_thinking(thought) if thought else ()

        budget = None if thinking_budget is None else ThinkingBudget(thinking_budget - len(prefix), closing)
        params = replace(params, seed=request.seed, cache_prompt=self._chat.remembers(request.view))
        completion = await self.sampler.generate(prompt.tokens + prefix, params, budget)
        tokens = [*prefix, *completion.tokens]
        if len(tokens) > params.max_tokens:  # the prefix counts too
            completion = replace(completion, finish_reason="length")
        content = self._renderer.without_ending(tokens[: params.max_tokens], completion.finish_reason)
        text = decode(content)
        answer = self._chat.read(text, request.view, prompt)
        action = answer.action if completion.finish_reason == "stop" else None
        more = {"reasoning": answer.reasoning, **self._version(completion)}
        if budget:
            more["forced_tokens"] = list(completion.forced)
        return make_decision(self._chat, request, prompt, completion, action, text, content, prefix, **more)

    def _version(self, completion: Completion) -> dict[str, Any]:
        """Only an external sampler knows which weights it used. The source stamps the local one's rows."""
        return {"policy_version": completion.version} if isinstance(self.sampler, ExternalSampler) else {}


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
