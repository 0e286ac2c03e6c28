"""A model's chat template: from messages to a prompt's text. Its conventions are found by rendering some probes."""

import datetime
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from sparring.core.errors import SparringError
from sparring.games import Message, Tool, ToolCall
from sparring.policies.chat import parsers
from sparring.policies.chat.parsers import DELIMITERS, PLAIN, Delimiters, delimiters_of, open_thought, split_reasoning

Messages = list[dict[str, str]]
NO_THINKING = {"enable_thinking": False}
_ASKED, _ASKED_AGAIN = {"role": "user", "content": "ASKED"}, {"role": "user", "content": "AGAIN"}
_ANSWERED = {"role": "assistant", "content": "ANSWERED"}
_HELD = "\ue000"  # a private-use character, which stands in for a reply while the template runs
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_OPENS = "|".join(re.escape(d.open.strip()) for d in DELIMITERS)
_CLOSES = "|".join(re.escape(d.close.strip()) for d in DELIMITERS)
_OPENING = re.compile(rf"(?:{_OPENS})\s*(?:(?:{_CLOSES})\s*)?\Z")
_BEFORE_HELD = re.compile(rf"((?:(?:{_OPENS})\s*)?(?: ?(?:{_CLOSES})\s*)?){_HELD}")
_DELIMITER = re.compile(f"({'|'.join(re.escape(d.bridge + d.close) for d in DELIMITERS)}|{_OPENS}|{_CLOSES})")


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


def _find_reply_format(render: Callable[..., str], markers: re.Pattern[str]) -> ReplyFormat:
    """`render(messages, **arguments)` runs the template, and gives "" if it fails. `markers` finds added tokens."""
    last = render([_ASKED, _ANSWERED], add_generation_prompt=False)
    earlier = render([_ASKED, _ANSWERED, _ASKED_AGAIN])
    delimiters, closing = _reasoning(render)
    endings = []
    for text in (last, earlier):
        after = text.partition("ANSWERED")[2].partition("AGAIN")[0]
        # A token that also follows a thought ends a message, but not the turn.
        end = next((marker for marker in markers.finditer(after) if marker[0] not in closing), None)
        if end:
            endings.append(after[: end.end()])
    return ReplyFormat(_header(render), delimiters, closing, tuple(endings))


def _header(render: Callable[..., str]) -> str:
    prompt = render([_ASKED], defaults=NO_THINKING)
    whole = render([_ASKED, _ANSWERED], defaults=NO_THINKING, add_generation_prompt=False)
    before, answered, _ = whole.partition("ANSWERED")
    header = before.removeprefix(prompt) if answered and before.startswith(prompt) else ""
    # An empty thought is no header: some templates write one for models that never think. A space joins the answer.
    delimiters = delimiters_of(header)
    return "" if delimiters and not delimiters.bridge else header.rstrip(" ")


def _reasoning(render: Callable[..., str]) -> tuple[Delimiters | None, str]:
    reply = _ANSWERED | {"reasoning_content": "REASONED"}  # Transformers also gives it under the field's other names
    turn = render([_ASKED, reply], add_generation_prompt=False).partition("ASKED")[2]
    before, answered, _ = turn.partition("ANSWERED")
    start, reasoned, closing = before.partition("REASONED")
    if not (reasoned and answered):
        return None, ""
    delimiters = open_thought(start)
    _, answer = split_reasoning(before)
    if not delimiters or answer is None:
        raise SparringError(
            f"The model's chat template writes reasoning as {before.strip()!r}. Sparring does not know these "
            "delimiters, so it could not keep the model's reasoning out of its actions."
        )
    return delimiters, closing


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
        self.takes_parts = False
        text = self._try([_ASKED])
        if "ASKED" not in text:
            self.takes_parts = "ASKED" in self._try([_in_parts(_ASKED)])
            if text and not self.takes_parts:
                raise SparringError("The model's chat template leaves out the text of a message.")
        self.has_system_role = "RULES" in self._try([{"role": "system", "content": "RULES"}, _ASKED])
        self.format: ReplyFormat = _find_reply_format(self._try, self._markers)
        endings = [self.encode_rest(text) for text in self.format.endings]
        ends = [*(tokens[-1] for tokens in endings), tokenizer.eos_token_id, *stops]
        self.ends: list[int] = [token for token in dict.fromkeys(ends) if token is not None]
        if not self.ends:
            raise SparringError("The model has no end token, so its replies could never finish.")
        self.ending: tuple[int, ...] = endings[0] if endings else (self.ends[0],)

    @cached_property
    def tool_parser(self) -> parsers.ToolParser:
        """The template's own format of tool calls, found by rendering one. `PLAIN` if we cannot parse that."""
        tool = Tool("probe", "TOLD", {"type": "object", "properties": {"key": {"type": "string"}}})
        call = ToolCall(tool.name, {"key": "value"})
        function = {"name": call.name, "arguments": call.arguments}
        asked, answered = {"role": "user", "content": "?"}, {"role": "tool", "content": "ANSWERED"}
        calls = {"content": "", "tool_calls": [{"type": "function", "id": "call00001", "function": function}]}
        written = self._try([asked, {"role": "assistant", **calls}, answered], tools=[tool])
        as_sampled = self._try([asked, {"role": "assistant", "content": "CALLED"}, answered], tools=[tool])
        for parser in (*parsers.NATIVE, PLAIN):  # an export may have learnt the plain one
            if parser.format_call(call) in written and "ANSWERED" in as_sampled:
                return parser if "TOLD" in as_sampled else PLAIN
        if "TOLD" in written:
            logging.getLogger("sparring").warning(
                "This chat template writes tool calls in a form that Sparring cannot read, so the model is told of "
                "its tools in plain text."
            )
        return PLAIN

    def render(
        self, conversation: Sequence[Message], tools: Sequence[Tool] = (), *, system: str = "", direct: bool = False
    ) -> tuple[Messages, str]:
        """The messages as the template gets them, and the prompt. With `direct` it is asked to switch thinking off."""
        if tools and self.tool_parser is PLAIN:
            system, tools = f"{system}\n{parsers.describe_tools(tools)}".strip(), ()
        system = self.escape_special_tokens(system)
        messages = self._messages(conversation, has_tool_role=bool(tools))
        if not self.tokenizer.chat_template:
            messages = _with_system_first(system, messages)
            ending = {"user": "\nReply:\n", "assistant": f"{self.tokenizer.eos_token or ''}\n"}
            return messages, "".join(m["content"] + ending.get(m["role"], "\n") for m in messages)
        defaults = NO_THINKING if direct else {}
        if self.has_system_role:
            apart = [{"role": "system", "content": system}, *messages] if system else messages
            with suppress(TemplateError):  # it may want the user to speak first
                return apart, self._text(apart, tools, defaults)
        together = _with_system_first(system, messages)
        try:
            return together, self._text(together, tools, defaults)
        except TemplateError as error:
            raise SparringError(f"The model's chat template refuses this conversation: {error}") from error

    def format_message(self, message: Message) -> str:
        """A message's text, with its tool calls in the model's own format."""
        calls = [self.tool_parser.format_call(call) for call in message.calls]
        return "\n".join(filter(None, [message.content, *calls]))

    def closing(self, thought: Delimiters) -> str:
        """The text that leads from an open thought to the answer."""
        return self.format.closing if thought == self.format.delimiters else thought.closing

    def encode_rest(self, text: str) -> tuple[int, ...]:
        """The tokens of text that follows other text. Some tokenizers put a space before the start of one."""
        anchor = self.tokenizer.eos_token or ""
        tokens = self.tokenizer.encode(anchor + text, add_special_tokens=False)
        return tuple(tokens[1:] if anchor else tokens)

    def escape_special_tokens(self, text: str, *, foreign: bool = False) -> str:
        """Break up text that spells a special token, which could otherwise end a message and forge the next.

        In `foreign` text, which a tool or another agent may have written, markers such as <tool_response> go too.
        """
        pattern = self._markers if foreign else self._special
        return pattern.sub(lambda token: f"{token[0][0]} {token[0][1:]}", text)

    def escape_reply(self, text: str) -> str:
        """As `escape_special_tokens`, but the delimiters of reasoning stay whole, even if they are special tokens."""
        return "".join(x if _DELIMITER.fullmatch(x) else self.escape_special_tokens(x) for x in _DELIMITER.split(text))

    def _messages(self, conversation: Sequence[Message], *, has_tool_role: bool) -> Messages:
        messages: Messages = []
        for message in conversation:
            role, text = message.role, self.format_message(message)
            content = self.escape_reply(text) if role == "assistant" else self.escape_special_tokens(text, foreign=True)
            if role == "tool" and not has_tool_role:
                role, content = "user", f"Result: {content}"
            if role == "user" and messages and messages[-1]["role"] == role:  # many templates insist on turns
                content = f"{messages.pop()['content']}\n{content}"
            messages.append({"role": role, "content": content})
        return messages

    def _text(self, messages: Messages, tools: Sequence[Tool], defaults: Mapping[str, Any]) -> str:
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
        # Clients add `strict` to a schema or reorder its keys, which must not change the prompt that was trained on.
        schemas = [Tool.schema(tool) for tool in tools] or None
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


def _with_system_first(system: str, messages: Messages) -> Messages:
    first, *rest = messages
    if first["role"] == "assistant":
        return [{"role": "user", "content": system}, *messages]
    return [{"role": "user", "content": f"{system}\n\n{first['content']}".lstrip()}, *rest]


def _any_of(texts: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=lambda text: (-len(text), text)))) or "(?!)")
