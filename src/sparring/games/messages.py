"""Conversations and tool calls, in one form for every game and policy. An action is always text."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


@dataclass(frozen=True)
class Tool:
    """What an agent is told about a tool. `parameters` is a JSON Schema."""

    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=lambda: {"type": "object", "properties": {}}, hash=False)

    def schema(self) -> dict[str, Any]:
        """As chat templates and OpenAI-compatible servers take it."""
        function = {"name": self.name, "description": self.description, "parameters": dict(self.parameters)}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolCall:
    """One call of a tool. If it could not be parsed, `arguments` is the text as written, and `name` may be empty."""

    name: str
    arguments: Mapping[str, Any] | str = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Message:
    """One message, as one agent sees it: its own have the role `assistant`. Each call is answered by one `tool`."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str
    calls: tuple[ToolCall, ...] = ()


def write_action(content: str, calls: Sequence[ToolCall]) -> str:
    """The action that says `content` and makes these calls."""
    bodies = (json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False) for call in calls)
    tagged = ["<tool_call>" + body.replace("</tool_call>", r"<\/tool_call>") + "</tool_call>" for body in bodies]
    return "\n".join([content, *tagged] if content else tagged)


def read_move(text: str, tools: Sequence[Tool]) -> Message:
    """What an action says, and which tools it calls.

    A call is `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`. An action that holds nothing else may also
    have a call of a known tool on each line, written as in Python: `search(name="Ada")`.
    """
    if not tools:
        return Message("assistant", text)
    if bodies := _TAGGED.findall(text):
        return Message("assistant", _TAGGED.sub("", text).strip(), tuple(map(call_from_json, bodies)))
    known = {tool.name: tool for tool in tools}
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if lines and all("(" in line and line.partition("(")[0] in known for line in lines):
        return Message("assistant", "", tuple(_call_from_python(line, known) for line in lines))
    return Message("assistant", text)


def call_from_json(text: str) -> ToolCall:
    try:
        call = _read_json(text)
    except (ValueError, RecursionError):
        call = None
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return ToolCall("", text.strip())
    return ToolCall(call["name"], read_arguments(call.get("arguments", call.get("parameters"))))


def read_arguments(arguments: Any) -> Mapping[str, Any] | str:
    """Models give a call's arguments as an object, as JSON text, as such text in JSON again, or not at all."""
    read = arguments
    with suppress(ValueError, RecursionError):
        while read and isinstance(read, str):
            read = _read_json(read)
    if read is None or read in ("", []):
        return {}
    if isinstance(read, dict):
        return read
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def _read_json(text: str) -> Any:
    """NaN is no JSON. An escape may spell half of an emoji, which no file can hold: it becomes a question mark."""
    return json.loads(json.dumps(json.loads(text), ensure_ascii=False, allow_nan=False).encode(errors="replace"))


def _call_from_python(line: str, tools: Mapping[str, Tool]) -> ToolCall:
    """Only literals are read, and nothing is run."""
    name, bracket, rest = line.partition("(")
    order = list(tools[name].parameters.get("properties", ()))
    try:
        call = ast.parse(f"tool({rest}", mode="eval").body
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and len(call.args) <= len(order):
            given = [*zip(order, call.args, strict=False), *((word.arg, word.value) for word in call.keywords)]
            arguments = {key: _literal(node) for key, node in given if key}
            if len(arguments) == len(given):
                return ToolCall(name, _read_json(json.dumps(arguments)))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        pass
    return ToolCall(name, bracket + rest)


def _literal(node: ast.expr) -> Any:
    return json.loads(node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)  # true, false and null
