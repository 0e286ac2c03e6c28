"""From a conversation to the text of a prompt."""

import logging
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from sparring.errors import SparringError
from sparring.games import Tool, ToolCall
from sparring.policies.conversation import Conversation
from sparring.policies.lm.dialects import NATIVE, PLAIN, Dialect, describe_tools

Messages = list[dict[str, str]]
_HELD = "\ue000"  # a private-use character, which stands in for a reply while the template runs


class Template:
    """A model's own chat template, or plain text for a model that has none.

    With `keep_reasoning`, earlier replies stay as they were written, whatever the template would make of them.
    """

    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any], *, keep_reasoning: bool = False) -> None:
        self.tokenizer, self._arguments, self._keep_reasoning = tokenizer, arguments, keep_reasoning
        added = tokenizer.added_tokens_decoder.values()
        special = {str(token) for token in added if token.special} | set(tokenizer.all_special_tokens)
        self._special = _any_of(special)
        self._markers = _any_of(special | {str(token) for token in added if re.fullmatch(r"[<[].+[]>]", str(token))})

    @cached_property
    def dialect(self) -> Dialect:
        """The template's own way to write a call, found by having it write one. `PLAIN` if we cannot read that."""
        tool = Tool("probe", "TOLD", {"type": "object", "properties": {"key": {"type": "string"}}})
        function = {"name": tool.name, "arguments": (arguments := {"key": "value"})}
        asked, answered = {"role": "user", "content": "?"}, {"role": "tool", "content": "ANSWERED"}
        calls = {"content": "", "tool_calls": [{"type": "function", "id": "call00001", "function": function}]}
        try:
            written = self._apply([asked, {"role": "assistant", **calls}, answered], [tool])
            as_sampled = self._apply([asked, {"role": "assistant", "content": "CALLED"}, answered], [tool])
        except (TemplateError, TypeError, ValueError):
            return PLAIN
        for dialect in NATIVE:
            if dialect.write(ToolCall(tool.name, arguments)) in written and "ANSWERED" in as_sampled:
                return dialect if "TOLD" in as_sampled else PLAIN
        if "TOLD" in written:
            logging.getLogger("sparring").warning(
                "This chat template writes tool calls in a form that Sparring cannot read, so the model is told of "
                "its tools in plain text."
            )
        return PLAIN

    def render(self, conversation: Conversation) -> tuple[Messages, str]:
        """The messages as the template gets them, and the prompt."""
        native = bool(conversation.tools) and self.dialect is not PLAIN
        tools, rules = conversation.tools if native else (), conversation.rules
        if conversation.tools and not native:
            rules = f"{rules}\n{describe_tools(conversation.tools)}".strip()
        messages = self._messages(conversation, native=native)
        if not self.tokenizer.chat_template:
            messages = _with_rules_first(self.defuse(rules), messages)
            ending = {"user": "\nReply:\n", "assistant": f"{self.tokenizer.eos_token or ''}\n"}
            return messages, "".join(m["content"] + ending.get(m["role"], "\n") for m in messages)
        apart = [{"role": "system", "content": self.defuse(rules)}, *messages] if rules else messages
        try:
            return apart, self._write(apart, tools)
        except TemplateError:  # some templates have no system role
            together = _with_rules_first(self.defuse(rules), messages)
        try:
            return together, self._write(together, tools)
        except TemplateError as error:
            raise SparringError(f"The model's chat template refuses this conversation: {error}") from error

    def defuse(self, text: str, *, foreign: bool = False) -> str:
        """Break up text that spells a special token, which could otherwise end a message and forge the next.

        In `foreign` text, which a tool or another agent may have written, markers such as <tool_response> go too.
        """
        return (self._markers if foreign else self._special).sub(lambda token: f"{token[0][0]} {token[0][1:]}", text)

    def _messages(self, conversation: Conversation, *, native: bool) -> Messages:
        messages: Messages = []
        for message in conversation.messages:
            role, own = message.role, message.role == "assistant"
            content = self.defuse(self.dialect.say(message) if message.calls else message.content, foreign=not own)
            if role == "tool" and not native:
                role, content = "user", f"Result: {content}"
            if role == "user" and messages and messages[-1]["role"] == role:  # many templates insist on turns
                content = f"{messages.pop()['content']}\n{content}"
            messages.append({"role": role, "content": content})
        return messages

    def _write(self, messages: Messages, tools: Sequence[Tool]) -> str:
        if not self._keep_reasoning:
            return self._apply(messages, tools)
        replies = iter([m["content"] for m in messages if m["role"] == "assistant"])
        held = [
            m | {"content": _HELD if m["role"] == "assistant" else m["content"].replace(_HELD, "")} for m in messages
        ]

        def put_back(place: re.Match[str]) -> str:
            reply = next(replies)
            return reply if reply.startswith("<think>") else (place[1] or "") + reply

        return re.sub(rf"(<think>\s*</think>\s*)?{_HELD}", put_back, self._apply(held, tools))

    def _apply(self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Tool]) -> str:
        schemas = [tool.schema() for tool in tools] or None
        ours = {"tools": schemas, "add_generation_prompt": True, "tokenize": False}
        return self.tokenizer.apply_chat_template(messages, **{**self._arguments, **ours})


def _with_rules_first(rules: str, messages: Messages) -> Messages:
    first, *rest = messages
    if first["role"] == "assistant":
        return [{"role": "user", "content": rules}, *messages]
    return [{"role": "user", "content": f"{rules}\n\n{first['content']}".lstrip()}, *rest]


def _any_of(texts: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts))) or "(?!)")
