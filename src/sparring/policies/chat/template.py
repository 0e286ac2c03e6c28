"""From a conversation to the text of a prompt."""

import datetime
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from sparring.core.errors import SparringError
from sparring.games import Tool, ToolCall
from sparring.policies.chat.conversation import Conversation
from sparring.policies.chat.reasoning import DELIMITERS, Delimiters, delimiters_of, open_thought, split_reasoning
from sparring.policies.chat.tool_parsers import NATIVE, PLAIN, ToolParser, describe_tools

# How a chat template frames a reply, found by having it write some.

NO_THINKING = {"enable_thinking": False}
_ASKED, _ASKED_AGAIN = {"role": "user", "content": "ASKED"}, {"role": "user", "content": "AGAIN"}
_ANSWERED = {"role": "assistant", "content": "ANSWERED"}


class ReplyFormat(NamedTuple):
    """What a template writes around an answer. A part that it does not have is empty.

    Attributes:
        header: Between the prompt and an answer that has no thought before it.
        delimiters: Of a thought, if the template takes one apart from the answer.
        closing: Between such a thought and the answer.
        endings: After the answer, up to the token that ends the turn. First in the last turn, then in an earlier one.
    """

    header: str = ""
    delimiters: Delimiters | None = None
    closing: str = ""
    endings: tuple[str, ...] = ()


def find_reply_format(write: Callable[..., str], markers: re.Pattern[str]) -> ReplyFormat:
    """`write(messages, **arguments)` runs the template, and gives "" if it fails. `markers` finds added tokens."""
    last, earlier = write([_ASKED, _ANSWERED], add_generation_prompt=False), write([_ASKED, _ANSWERED, _ASKED_AGAIN])
    delimiters, closing = _reasoning(write)
    endings = []
    for text in (last, earlier):
        after = text.partition("ANSWERED")[2].partition("AGAIN")[0]
        # A token that also follows a thought ends a message, but not the turn.
        if end := next((marker for marker in markers.finditer(after) if marker[0] not in closing), None):
            endings.append(after[: end.end()])
    return ReplyFormat(_header(write), delimiters, closing, tuple(endings))


def _header(write: Callable[..., str]) -> str:
    prompt = write([_ASKED], defaults=NO_THINKING)
    whole = write([_ASKED, _ANSWERED], defaults=NO_THINKING, add_generation_prompt=False)
    before, answered, _ = whole.partition("ANSWERED")
    header = before.removeprefix(prompt) if answered and before.startswith(prompt) else ""
    # An empty thought is no header: some templates write one for models that never think. A space joins the answer.
    delimiters = delimiters_of(header)
    return "" if delimiters and not delimiters.bridge else header.rstrip(" ")


def _reasoning(write: Callable[..., str]) -> tuple[Delimiters | None, str]:
    reply = _ANSWERED | {"reasoning_content": "REASONED"}  # Transformers also gives it under the field's other names
    turn = write([_ASKED, reply], add_generation_prompt=False).partition("ASKED")[2]
    before, answered, _ = turn.partition("ANSWERED")
    start, reasoned, closing = before.partition("REASONED")
    if not (reasoned and answered):
        return None, ""
    if not (delimiters := open_thought(start)) or split_reasoning(before)[1] is None:
        raise SparringError(
            f"The model's chat template writes reasoning as {before.strip()!r}. Sparring does not know these "
            "delimiters, so it could not keep the model's reasoning out of its moves."
        )
    return delimiters, closing


Messages = list[dict[str, str]]
_HELD = "\ue000"  # a private-use character, which stands in for a reply while the template runs
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_OPENS, _CLOSES = ("|".join(re.escape(d[side].strip()) for d in DELIMITERS) for side in (0, 1))
_OPENING = re.compile(rf"(?:{_OPENS})\s*(?:(?:{_CLOSES})\s*)?\Z")
_BEFORE_HELD = re.compile(rf"((?:(?:{_OPENS})\s*)?(?: ?(?:{_CLOSES})\s*)?){_HELD}")
_DELIMITER = re.compile(f"({'|'.join(re.escape(d.bridge + d.close) for d in DELIMITERS)}|{_OPENS}|{_CLOSES})")


class Template:
    """A model's own chat template, or plain text for a model that has none.

    With `keep_reasoning`, earlier replies stay as they were written, whatever the template would make of them.
    `date` is the day that the template takes for today. `stops` are the end tokens that the model's files list.

    Attributes:
        takes_parts: It wants a message's text in a list of parts, as those of many vision models do.
        has_system_role: It writes a system message.
        ending: The tokens that follow an answer. The last ends the turn.
        ends: All tokens that end a reply.
    """

    def __init__(
        self,
        tokenizer: Any,
        arguments: Mapping[str, Any],
        *,
        keep_reasoning: bool = False,
        date: str | None = None,
        stops: Sequence[int] = (),
    ) -> None:
        self.tokenizer, self.arguments, self._keep_reasoning = tokenizer, arguments, keep_reasoning
        dated = "strftime_now" in str(tokenizer.chat_template)
        self.date = (date or datetime.date.today().isoformat()) if dated else None
        added = tokenizer.added_tokens_decoder.values()
        special = {str(token) for token in added if token.special} | set(tokenizer.all_special_tokens)
        self._special = _any_of(special)
        self._markers = _any_of(special | {str(token) for token in added if re.fullmatch(r"[<[].+[]>]", str(token))})
        asked = {"role": "user", "content": "ASKED"}
        self.takes_parts = False
        if "ASKED" not in (written := self._try([asked])):
            self.takes_parts = "ASKED" in self._try([_in_parts(asked)])
            if written and not self.takes_parts:
                raise SparringError("The model's chat template leaves out the text of a message.")
        self.has_system_role = "RULES" in self._try([{"role": "system", "content": "RULES"}, asked])
        self.format: ReplyFormat = find_reply_format(self._try, self._markers)
        endings = [self.encode_rest(text) for text in self.format.endings]
        ends = [*(tokens[-1] for tokens in endings), tokenizer.eos_token_id, *stops]
        self.ends: list[int] = [token for token in dict.fromkeys(ends) if token is not None]
        if not self.ends:
            raise SparringError("The model has no end token, so its replies could never finish.")
        self.ending: tuple[int, ...] = endings[0] if endings else (self.ends[0],)

    @cached_property
    def dialect(self) -> ToolParser:
        """The template's own way to write a call, found by having it write one. `PLAIN` if we cannot read that."""
        tool = Tool("probe", "TOLD", {"type": "object", "properties": {"key": {"type": "string"}}})
        function = {"name": tool.name, "arguments": (arguments := {"key": "value"})}
        asked, answered = {"role": "user", "content": "?"}, {"role": "tool", "content": "ANSWERED"}
        calls = {"content": "", "tool_calls": [{"type": "function", "id": "call00001", "function": function}]}
        written = self._try([asked, {"role": "assistant", **calls}, answered], tools=[tool])
        as_sampled = self._try([asked, {"role": "assistant", "content": "CALLED"}, answered], tools=[tool])
        for dialect in (*NATIVE, PLAIN):  # an export may have learnt the plain one
            if dialect.write(ToolCall(tool.name, arguments)) in written and "ANSWERED" in as_sampled:
                return dialect if "TOLD" in as_sampled else PLAIN
        if "TOLD" in written:
            logging.getLogger("sparring").warning(
                "This chat template writes tool calls in a form that Sparring cannot read, so the model is told of "
                "its tools in plain text."
            )
        return PLAIN

    def render(self, conversation: Conversation, *, direct: bool = False) -> tuple[Messages, str]:
        """The messages as the template gets them, and the prompt. With `direct` it is asked to switch thinking off."""
        native = bool(conversation.tools) and self.dialect is not PLAIN
        tools, rules = conversation.tools if native else (), conversation.rules
        if conversation.tools and not native:
            rules = f"{rules}\n{describe_tools(conversation.tools)}".strip()
        messages = self._messages(conversation, native=native)
        if not self.tokenizer.chat_template:
            messages = _with_rules_first(self.escape_special_tokens(rules), messages)
            ending = {"user": "\nReply:\n", "assistant": f"{self.tokenizer.eos_token or ''}\n"}
            return messages, "".join(m["content"] + ending.get(m["role"], "\n") for m in messages)
        defaults = NO_THINKING if direct else {}
        if self.has_system_role:
            apart = [{"role": "system", "content": self.escape_special_tokens(rules)}, *messages] if rules else messages
            with suppress(TemplateError):  # it may want the user to speak first
                return apart, self._write(apart, tools, defaults)
        together = _with_rules_first(self.escape_special_tokens(rules), messages)
        try:
            return together, self._write(together, tools, defaults)
        except TemplateError as error:
            raise SparringError(f"The model's chat template refuses this conversation: {error}") from error

    def closing(self, thought: Delimiters) -> str:
        """The text that leads from an open thought to the answer."""
        return self.format.closing if thought == self.format.delimiters else thought.closing

    def encode_rest(self, text: str) -> tuple[int, ...]:
        """The tokens of text that follows other text. Some tokenizers put a space before the start of one."""
        anchor = self.tokenizer.eos_token or ""
        return tuple(self.tokenizer.encode(anchor + text, add_special_tokens=False)[bool(anchor) :])

    def escape_special_tokens(self, text: str, *, foreign: bool = False) -> str:
        """Break up text that spells a special token, which could otherwise end a message and forge the next.

        In `foreign` text, which a tool or another agent may have written, markers such as <tool_response> go too.
        """
        return (self._markers if foreign else self._special).sub(lambda token: f"{token[0][0]} {token[0][1:]}", text)

    def defuse_reply(self, text: str) -> str:
        """As `defuse`, but the delimiters of reasoning stay whole, since they may be special tokens."""
        return "".join(x if _DELIMITER.fullmatch(x) else self.escape_special_tokens(x) for x in _DELIMITER.split(text))

    def _messages(self, conversation: Conversation, *, native: bool) -> Messages:
        messages: Messages = []
        for message in conversation.messages:
            role, text = message.role, self.dialect.say(message) if message.calls else message.content
            content = self.defuse_reply(text) if role == "assistant" else self.escape_special_tokens(text, foreign=True)
            if role == "tool" and not native:
                role, content = "user", f"Result: {content}"
            if role == "user" and messages and messages[-1]["role"] == role:  # many templates insist on turns
                content = f"{messages.pop()['content']}\n{content}"
            messages.append({"role": role, "content": content})
        return messages

    def _write(self, messages: Messages, tools: Sequence[Tool], defaults: Mapping[str, Any]) -> str:
        if not self._keep_reasoning:
            return self._apply([self._with_thought_apart(m) for m in messages], tools=tools, defaults=defaults)
        replies = iter([m["content"] for m in messages if m["role"] == "assistant"])
        held = [
            m | {"content": _HELD if m["role"] == "assistant" else m["content"].replace(_HELD, "")} for m in messages
        ]

        def put_back(place: re.Match[str]) -> str:
            reply = next(replies)
            return reply if _DELIMITER.match(reply.lstrip()) else place[1] + reply

        return _BEFORE_HELD.sub(put_back, self._apply(held, tools=tools, defaults=defaults))

    def _with_thought_apart(self, message: dict[str, str]) -> dict[str, str]:
        """A template that has a field for reasoning would take any in the text for part of the answer."""
        if message["role"] != "assistant" or not (self.format.delimiters and delimiters_of(message["content"])):
            return message
        thought, answer = split_reasoning(message["content"])
        return message | {"content": (answer or "").lstrip()} | ({"reasoning_content": thought} if thought else {})

    def _apply(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Tool] = (),
        defaults: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        schemas = [tool.schema() for tool in tools] or None
        ours: dict[str, Any] = {"tools": schemas, "add_generation_prompt": add_generation_prompt, "tokenize": False}
        if self.date:  # Transformers lets no function in as an argument, so the date is written into the template
            day, text = datetime.date.fromisoformat(self.date), self.tokenizer.get_chat_template(tools=schemas)
            ours["chat_template"] = _TODAY.sub(lambda call: repr(day.strftime(call[2])), text)
        given = [_in_parts(message) for message in messages] if self.takes_parts else messages
        return self.tokenizer.apply_chat_template(given, **{**(defaults or {}), **self.arguments, **ours})

    def _try(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        """What the template writes, or "" if it cannot."""
        try:
            return self._apply(messages, **options) if self.tokenizer.chat_template else ""
        except (TemplateError, TypeError, ValueError):
            return ""


def opening_of(prompt: str) -> str:
    """The delimiters with which a template has begun the reply: an open thought, an empty one, or nothing."""
    opening = _OPENING.search(prompt)
    return opening[0] if opening else ""


def _in_parts(message: Mapping[str, Any]) -> dict[str, Any]:
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def _with_rules_first(rules: str, messages: Messages) -> Messages:
    first, *rest = messages
    if first["role"] == "assistant":
        return [{"role": "user", "content": rules}, *messages]
    return [{"role": "user", "content": f"{rules}\n\n{first['content']}".lstrip()}, *rest]


def _any_of(texts: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=lambda text: (-len(text), text)))) or "(?!)")
