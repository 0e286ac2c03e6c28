"""The chat renderer: from messages and tools to prompt tokens, and between a model's replies and messages."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from sparring.core.errors import SparringError
from sparring.games import Message, Tool
from sparring.policies.chat.parsers import Delimiters, delimiters_of, open_thought, split_reasoning
from sparring.policies.chat.template import Messages, Template, opening_of

Tokens = tuple[int, ...]
_CACHED_CHOICES = 16_384


class Span(NamedTuple):
    """A stretch of a conversation's text, with the ids that the model read or generated for it."""

    text: str
    tokens: Tokens


@dataclass(frozen=True)
class Prompt:
    """A rendered conversation.

    Attributes:
        messages: As the chat template got them.
        spans: The text and its tokens, turn by turn.
        opening: The reasoning delimiters with which the template has begun the reply.
    """

    messages: Messages
    spans: tuple[Span, ...]
    tokens: Tokens
    opening: str

    def thinking(self, reply: str = "") -> Delimiters | None:
        """The format of the thought that is open after this much of a reply, if one is."""
        return open_thought(self.opening + reply)


class Choices:
    """The trie of the legal actions' tokens. Each action ends as a turn does, so `1` and `10` both fit.

    Attributes:
        forks: The tokens that may follow each prefix, where there are several. Only there is the model consulted.
    """

    def __init__(self, sequences: Sequence[Tokens]) -> None:
        self.sequences = sequences
        self.longest = max(map(len, sequences))
        following: dict[Tokens, dict[int, None]] = {}
        for sequence in sequences:
            for length, token in enumerate(sequence):
                following.setdefault(sequence[:length], {})[token] = None
        self.forks = {prefix: tuple(tokens) for prefix, tokens in following.items() if len(tokens) > 1}


class Renderer:
    """Turns messages into tokens with a model's chat template. It knows nothing of games, and keeps no conversation."""

    def __init__(self, template: Template) -> None:
        self.template, self.tokenizer, self.ending = template, template.tokenizer, template.ending
        self.choices = lru_cache(_CACHED_CHOICES)(self._choices)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        system: str = "",
        earlier: Sequence[Span] = (),
        direct: bool = False,
    ) -> Prompt:
        """The prompt that asks for the next reply.

        Args:
            system: The system prompt.
            earlier: The spans of earlier turns. They keep their ids as far as the template leaves their text alone.
            direct: End the prompt where the answer begins, past any thought.
        """
        templated, text = self.template.render(messages, tools, system=system, direct=direct)
        if direct:
            text += self._lead_to_answer(opening_of(text))
        spans, done = [], 0
        for span in earlier:
            if not text.startswith(span.text, done):
                break
            spans.append(span)
            done += len(span.text)
        spans.append(Span(text[done:], self.template.encode_rest(text[done:]) if spans else self._encode_start(text)))
        tokens = tuple(token for span in spans for token in span.tokens)
        return Prompt(templated, tuple(spans), tokens, opening_of(text))

    def encode(self, text: str) -> Tokens:
        """The tokens of text from a game, none of which is a special token."""
        return tuple(self.tokenizer.encode(self.template.escape_special_tokens(text), add_special_tokens=False))

    def encode_reply(self, text: str) -> Tokens:
        """The tokens of a reply, of which only the delimiters of its reasoning may be special."""
        return tuple(self.tokenizer.encode(self.template.escape_reply(text), add_special_tokens=False))

    def end_of_thinking(self, thought: Delimiters) -> Tokens:
        return self.template.encode_rest(self.template.closing(thought))

    def without_ending(self, tokens: Sequence[int], finish_reason: str | None) -> Tokens:
        """A reply's tokens without those that end it, which the template supplies in later prompts."""
        if finish_reason != "stop":
            return tuple(tokens)
        content, trailer = tuple(tokens[:-1]), self.ending[:-1]
        return content[: -len(trailer)] if trailer and content[-len(trailer) :] == trailer else content

    def format_reply(self, answer: str, prompt: Prompt, thought: str = "") -> str:
        """The reply that gives this answer. The `thought` comes first only where the template has opened one."""
        return (thought if prompt.thinking() else "") + self._lead_to_answer(prompt.opening) + answer

    def convert_reply(self, text: str, prompt: Prompt) -> str:
        """Another model's reply as this one would give it after this prompt, with its own delimiters for reasoning."""
        opened, theirs = prompt.thinking(), delimiters_of(text)
        own = opened or self.template.format.delimiters
        thought, answer = split_reasoning(text)
        if own and theirs and theirs != own and answer is not None:
            text = own.open + thought + self.template.closing(own) + answer.lstrip()
        if opened:
            return text.removeprefix(opened.open)
        return text if theirs else self.template.format.header + text

    def _choices(self, actions: Sequence[str]) -> Choices:
        sequences = [(*self.encode(action), *self.ending) for action in actions]
        if len(set(sequences)) < len(actions):
            raise SparringError(f"The model's tokenizer cannot tell these actions apart: {', '.join(actions)}.")
        return Choices(sequences)

    def _lead_to_answer(self, opening: str) -> str:
        """What comes between a prompt that ends with this and the answer."""
        thought = open_thought(opening)
        return self.template.closing(thought) if thought else self.template.format.header

    def _encode_start(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=not self.tokenizer.chat_template))
