"""From a view and what came before it to prompt tokens, and from a reply to a move."""

import re
from collections.abc import Sequence
from functools import lru_cache
from math import inf
from typing import NamedTuple

from sparring.errors import SparringError
from sparring.games import Message, View, read_move
from sparring.games.messages import write_move
from sparring.policies.conversation import Conversation, hear, read_reply
from sparring.policies.interface import Decision, Request
from sparring.policies.lm.template import Messages, Template

Tokens = tuple[int, ...]
Pieces = tuple[tuple[str, Tokens], ...]  # stretches of text, each with the ids that the model read or wrote for it
_END_OF_THINKING = "\n</think>\n\n"
_CACHED_PROMPTS = 16_384
_OPENING = re.compile(r"<think>\s*(</think>\s*)?\Z")


class History(NamedTuple):
    """What an agent remembers of an episode."""

    conversation: Conversation
    pieces: Pieces


class Prompt(NamedTuple):
    history: History  # up to and including this prompt
    messages: Messages
    tokens: Tokens
    opening: str  # the <think> tags with which the template has begun the reply

    def thinking(self, reply: str = "") -> bool:
        """Whether a <think> tag is open after this much of a reply."""
        return (self.opening + reply).rfind("<think>") > (self.opening + reply).rfind("</think>")


class Chat:
    """Earlier turns keep their ids for as long as the template leaves their text alone. The rest is encoded anew.

    Attributes:
        limit: The most tokens of a prompt and its reply. To stay within it, a chat that `drops` loses early turns.
        full: The decision for when that is not enough.
    """

    def __init__(
        self, template: Template, *, reason: bool, history: bool = False, limit: float = inf, drops: bool = False
    ) -> None:
        self._template, self._reason, self._history, self._drops = template, reason, history, drops
        self.tokenizer, self.limit = (tokenizer := template.tokenizer), limit
        self.full = Decision(None, truncated=f"The context of {limit} tokens is full.")
        self.end_of_thinking = tuple(tokenizer.encode(_END_OF_THINKING, add_special_tokens=False))
        self._first = lru_cache(_CACHED_PROMPTS)(lambda view: self.prompt_for(hear(view, reason=reason), ()))

    def encode(self, text: str) -> Tokens:
        """The tokens of text from a game, none of which is a special token."""
        return tuple(self.tokenizer.encode(self._template.defuse(text), add_special_tokens=False))

    def prompt(self, view: View, history: History | None = None) -> Prompt:
        if history is None:
            return self._first(view)
        return self.prompt_for(hear(view, history.conversation, reason=self._reason), history.pieces)

    def remembers(self, view: View) -> bool:
        return self._history or bool(view.messages)

    def fit(self, request: Request, room: int) -> Prompt | None:
        """A prompt that leaves this much room for the reply, or None if there is none."""
        if room >= self.limit:
            raise SparringError(
                f"Replies of up to {room} tokens do not fit the {self.limit} positions of the model's context. "
                "Lower max_new_tokens."
            )
        prompt = self.prompt(request.view, request.memory)
        while len(prompt.tokens) + room > self.limit:
            if not (self._drops and (shorter := prompt.history.conversation.shortened())):
                return None
            prompt = self.prompt_for(shorter, prompt.history.pieces)
        return prompt

    def read(self, text: str, view: View, prompt: Prompt) -> tuple[str | None, str]:
        """The move in a reply, or None, and the reasoning that led to it."""
        action, reasoning = read_reply(prompt.opening + text, view.actions)
        if action and view.tools and view.actions is None:
            message = self._template.dialect.read(action, view.tools)
            action = write_move(message.content, message.calls)
        return action, reasoning

    def say(self, action: str, view: View, prompt: Prompt, thought: str = "") -> str:
        """A reply that makes this move. The `thought` comes first only where the template has opened one."""
        if view.actions is None and view.tools:
            action = self._template.dialect.say(read_move(action, view.tools))
        elif view.actions and self._reason:
            action = f"[{action}]"
        return thought + _END_OF_THINKING + action if prompt.thinking() else action

    def write(self, message: Message) -> str:
        """A reply, with its tool calls in the model's own form."""
        return self._template.dialect.say(message) if message.calls else message.content

    def after(self, prompt: Prompt, text: str, tokens: Sequence[int], *, valid: bool) -> History:
        """The history once a reply is added. Its `tokens` lack the end token, which the template supplies."""
        conversation, pieces = prompt.history
        reply = Message("assistant", prompt.opening + text)
        return History(conversation.after(reply, valid=valid), (*pieces, (self._template.defuse(text), tuple(tokens))))

    def prompt_for(self, conversation: Conversation, earlier: Pieces) -> Prompt:
        messages, text = self._template.render(conversation)
        pieces, done = [], 0
        for piece in earlier:
            if not text.startswith(piece[0], done):
                break
            pieces.append(piece)
            done += len(piece[0])
        pieces.append((text[done:], self._encode_rest(text[done:], first=not pieces)))
        opening = _OPENING.search(text)
        tokens = tuple(token for _, ids in pieces for token in ids)
        return Prompt(History(conversation, tuple(pieces)), messages, tokens, opening[0] if opening else "")

    def _encode_rest(self, text: str, *, first: bool) -> Tokens:
        if first:
            return tuple(self.tokenizer.encode(text, add_special_tokens=not self.tokenizer.chat_template))
        anchor = self.tokenizer.eos_token or ""  # some tokenizers put a space before the start of a text
        return tuple(self.tokenizer.encode(anchor + text, add_special_tokens=False)[bool(anchor) :])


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
