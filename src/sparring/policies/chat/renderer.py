"""From a view and what came before it to prompt tokens, and from a reply to an action."""

from collections.abc import Sequence
from functools import lru_cache
from math import inf
from typing import NamedTuple

from sparring.core.errors import SparringError
from sparring.games import Message, View, read_move
from sparring.games.messages import write_action
from sparring.policies.base import Decision, Request
from sparring.policies.chat.conversation import Conversation, has_malformed_call, hear, read_reply
from sparring.policies.chat.reasoning import Delimiters, delimiters_of, open_thought, split_reasoning
from sparring.policies.chat.template import Messages, Template, opening_of

Tokens = tuple[int, ...]
Pieces = tuple[tuple[str, Tokens], ...]  # stretches of text, each with the ids that the model read or wrote for it
_CACHED_PROMPTS = 16_384


class History(NamedTuple):
    """What an agent remembers of an episode."""

    conversation: Conversation
    pieces: Pieces


class Prompt(NamedTuple):
    history: History  # up to and including this prompt
    messages: Messages
    tokens: Tokens
    opening: str  # the delimiters with which the template has begun the reply

    def thinking(self, reply: str = "") -> Delimiters | None:
        """The format of the thought that is open after this much of a reply, if one is."""
        return open_thought(self.opening + reply)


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
        self.tokenizer, self.limit = template.tokenizer, limit
        self.full = Decision(None, truncated=f"The context of {limit} tokens is full.")
        self.ending = template.ending
        self._first = lru_cache(_CACHED_PROMPTS)(lambda view: self._next(view, None))

    def encode(self, text: str) -> Tokens:
        """The tokens of text from a game, none of which is a special token."""
        return tuple(self.tokenizer.encode(self._template.escape_special_tokens(text), add_special_tokens=False))

    def encode_reply(self, text: str) -> Tokens:
        """The tokens of a reply, of which only the delimiters of its reasoning may be special."""
        return tuple(self.tokenizer.encode(self._template.defuse_reply(text), add_special_tokens=False))

    def end_of_thinking(self, thought: Delimiters) -> Tokens:
        return self._template.encode_rest(self._template.closing(thought))

    def said(self, tokens: Sequence[int], finish_reason: str | None) -> Tokens:
        """A reply's tokens without those that end it, which the template supplies in later prompts."""
        if finish_reason != "stop":
            return tuple(tokens)
        said, trailer = tuple(tokens[:-1]), self.ending[:-1]
        return said[: -len(trailer)] if trailer and said[-len(trailer) :] == trailer else said

    def prompt(self, view: View, history: History | None = None) -> Prompt:
        return self._first(view) if history is None else self._next(view, history)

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
            prompt = self.prompt_for(shorter, prompt.history.pieces, direct=self._chooses(request.view))
        return prompt

    def read(self, text: str, view: View, prompt: Prompt) -> tuple[str | None, str]:
        """The action in a reply, or None, and the reasoning that led to it."""
        action, reasoning = read_reply(prompt.opening + text, view.actions)
        if action and view.tools and view.actions is None:
            message = self._template.dialect.read(action, view.tools)
            action = None if has_malformed_call(message, view.tools) else write_action(message.content, message.calls)
        return action, reasoning

    def say(self, action: str, view: View, prompt: Prompt, thought: str = "") -> str:
        """A reply that makes this action. The `thought` comes first only where the template has opened one."""
        if view.actions is None and view.tools:
            action = self._template.dialect.say(read_move(action, view.tools))
        elif view.actions and self._reason:
            action = f"[{action}]"
        return (thought if prompt.thinking() else "") + self._lead(prompt.opening) + action

    def adopt(self, text: str, prompt: Prompt) -> str:
        """Another's reply as this model would write it after this prompt, with its own delimiters for reasoning."""
        opened, theirs = prompt.thinking(), delimiters_of(text)
        own, (thought, answer) = opened or self._template.format.delimiters, split_reasoning(text)
        if own and theirs and theirs != own and answer is not None:
            text = own.open + thought + self._template.closing(own) + answer.lstrip()
        if opened:
            return text.removeprefix(opened.open)
        return text if theirs else self._template.format.header + text

    def write(self, message: Message) -> str:
        """A reply, with its tool calls in the model's own form."""
        return self._template.dialect.say(message) if message.calls else message.content

    def after(self, prompt: Prompt, text: str, tokens: Sequence[int], *, valid: bool) -> History:
        """The history once a reply is added. Its `tokens` are those that it `said`."""
        conversation, pieces = prompt.history
        reply = Message("assistant", prompt.opening + text)
        piece = (self._template.defuse_reply(text), tuple(tokens))
        return History(conversation.after(reply, valid=valid), (*pieces, piece))

    def prompt_for(self, conversation: Conversation, earlier: Pieces, *, direct: bool = False) -> Prompt:
        """A `direct` prompt ends where the answer begins, past any thought."""
        messages, text = self._template.render(conversation, direct=direct)
        if direct:
            text += self._lead(opening_of(text))
        pieces, done = [], 0
        for piece in earlier:
            if not text.startswith(piece[0], done):
                break
            pieces.append(piece)
            done += len(piece[0])
        pieces.append((text[done:], self._encode_rest(text[done:], first=not pieces)))
        tokens = tuple(token for _, ids in pieces for token in ids)
        return Prompt(History(conversation, tuple(pieces)), messages, tokens, opening_of(text))

    def _chooses(self, view: View) -> bool:
        return not self._reason and view.actions is not None

    def _next(self, view: View, history: History | None) -> Prompt:
        conversation, pieces = history or (None, ())
        return self.prompt_for(hear(view, conversation, reason=self._reason), pieces, direct=self._chooses(view))

    def _lead(self, opening: str) -> str:
        """What comes between a prompt that ends with this and the answer."""
        return self._template.closing(thought) if (thought := open_thought(opening)) else self._template.format.header

    def _encode_rest(self, text: str, *, first: bool) -> Tokens:
        if first:
            return tuple(self.tokenizer.encode(text, add_special_tokens=not self.tokenizer.chat_template))
        return self._template.encode_rest(text)


class Choices:
    """The trie of the legal actions' tokens. Each action ends as a turn does, so `1` and `10` both fit."""

    def __init__(self, actions: Sequence[str], chat: Chat) -> None:
        self.sequences = [(*chat.encode(action), *chat.ending) for action in actions]
        if len(set(self.sequences)) < len(actions):
            raise SparringError(f"The model's tokenizer cannot tell these moves apart: {', '.join(actions)}.")
        following: dict[Tokens, dict[int, None]] = {}
        for sequence in self.sequences:
            for length, token in enumerate(sequence):
                following.setdefault(sequence[:length], {})[token] = None
        # The model is consulted only where there is more than one way on.
        self.forks = {prefix: tuple(tokens) for prefix, tokens in following.items() if len(tokens) > 1}
