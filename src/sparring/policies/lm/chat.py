"""From a view to prompt tokens, and from a reply to a move."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from jinja2 import TemplateError

from sparring.errors import SparringError
from sparring.games import View

Tokens = tuple[int, ...]
_CACHED_PROMPTS = 16_384


class Prompt(NamedTuple):
    messages: list[dict[str, str]]
    tokens: Tokens
    thinking: bool  # the template has opened a <think> tag for the model to close


class Chat:
    """Writes prompts with a model's own chat template, or as plain text for a model that has none."""

    def __init__(self, tokenizer: Any, *, reason: bool) -> None:
        self.tokenizer, self._reason = tokenizer, reason
        special = {str(token) for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._special = re.compile("|".join(map(re.escape, special | set(tokenizer.all_special_tokens))) or "(?!)")
        self.prompt = lru_cache(_CACHED_PROMPTS)(self._prompt)

    def encode(self, text: str) -> Tokens:
        """The tokens of text from a game, none of which is a special token."""
        return tuple(self.tokenizer.encode(self._defuse(text), add_special_tokens=False))

    def _prompt(self, view: View) -> Prompt:
        # What changes least comes first, since only a common beginning can be shared.
        rules, question = view.rules, view.observation
        if view.actions and self._reason:
            answers = " or ".join(f"[{action}]" for action in view.actions)
            rules = f"{rules} You may think first. End your reply with your move in square brackets."
            question = f"{question}\nAnswer with {answers}."
        elif view.actions:
            rules = f"{rules} Reply with your move and nothing else."
            question = f"Legal moves: {', '.join(view.actions)}\n{question}"
        rules, question = self._defuse(rules.strip()), self._defuse(question)
        together = [{"role": "user", "content": f"{rules}\n\n{question}".lstrip()}]
        if not self.tokenizer.chat_template:
            return Prompt(together, tuple(self.tokenizer.encode(f"{together[0]['content']}\nReply:\n")), False)
        apart = [{"role": "system", "content": rules}, {"role": "user", "content": question}]
        try:
            return self._render(apart if rules else together)
        except TemplateError:  # some templates have no system role
            return self._render(together)

    def _render(self, messages: list[dict[str, str]]) -> Prompt:
        text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        tokens = tuple(self.tokenizer.encode(text, add_special_tokens=False))
        return Prompt(messages, tokens, text.rstrip().endswith("<think>"))

    def _defuse(self, text: str) -> str:
        """Break up text that spells a special token, which could otherwise end a message and forge the next."""
        return self._special.sub(lambda token: f"{token[0][0]} {token[0][1:]}", text)


class Choices:
    """The trie of the legal moves' tokens. Each move ends with the end token, so `1` and `10` both fit."""

    def __init__(self, actions: Sequence[str], chat: Chat, end: int) -> None:
        self.sequences = [(*chat.encode(action), end) for action in actions]
        if len(set(self.sequences)) < len(actions):
            raise SparringError(f"The model's tokenizer cannot tell these moves apart: {', '.join(actions)}.")
        following: dict[Tokens, dict[int, None]] = {}
        for sequence in self.sequences:
            for length, token in enumerate(sequence):
                following.setdefault(sequence[:length], {})[token] = None
        # The model is consulted only where there is more than one way on.
        self.forks = {prefix: tuple(tokens) for prefix, tokens in following.items() if len(tokens) > 1}
