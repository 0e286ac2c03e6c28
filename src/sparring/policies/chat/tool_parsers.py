"""The ways in which models write tool calls."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from sparring.games import Message, Tool, ToolCall, read_move
from sparring.games.messages import call_from_json

_PARAMETER = re.compile(r"<parameter=([^>]*)>\n?(.*?)\n?</parameter>", re.DOTALL)


class ToolParser(NamedTuple):
    write: Callable[[ToolCall], str]
    read: Callable[[str, Sequence[Tool]], Message]

    def say(self, message: Message) -> str:
        return "\n".join(filter(None, [message.content, *map(self.write, message.calls)]))


def describe_tools(tools: Sequence[Tool]) -> str:
    """For a chat template that cannot. It asks for `PLAIN` calls, which take a third of the tokens of JSON."""
    lines = ["Tools:"]
    for tool in tools:
        properties, required = tool.parameters.get("properties", {}), tool.parameters.get("required", ())
        signature = ", ".join(f"{key}{'' if key in required else '?'}: {_type(x)}" for key, x in properties.items())
        lines.append(f"{tool.name}({signature}) {tool.description}".strip())
        lines += [f"  {key}: {x['description']}" for key, x in properties.items() if x.get("description")]
        lines += [f"  {key}: {json.dumps(x)}" for key, x in tool.parameters.get("$defs", {}).items()]
    example = ", ".join(f'{key}="..."' for key in list(tools[0].parameters.get("properties", ()))[:1])
    return "\n".join([*lines, f"To use a tool, reply with nothing but the call: {tools[0].name}({example})"])


def _type(schema: Mapping[str, Any]) -> str:
    shape = {key: value for key, value in schema.items() if key not in ("description", "title", "default")}
    return str(shape["type"]) if shape.keys() == {"type"} else json.dumps(shape) if shape else "any"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _write_plain(call: ToolCall) -> str:
    if isinstance(call.arguments, str):
        return call.name + call.arguments
    return f"{call.name}({', '.join(f'{key}={_json(value)}' for key, value in call.arguments.items())})"


def _write_tagged(call: ToolCall) -> str:
    return f"<tool_call>\n{_json({'name': call.name, 'arguments': call.arguments})}\n</tool_call>"


def _write_bare(call: ToolCall) -> str:
    return _json({"name": call.name, "parameters": call.arguments})


def _read_bare(text: str, tools: Sequence[Tool]) -> Message:
    body = text.strip().removeprefix("<|python_tag|>").lstrip()
    names = "|".join(re.escape(tool.name) for tool in tools)
    if not re.match(rf'\{{.*"name"(\s*:\s*"({names})"|.*"(parameters|arguments)")', body, re.DOTALL):
        return read_move(text, tools)
    calls = []
    while body:  # several calls are set apart by semicolons or lines
        try:
            end = json.JSONDecoder().raw_decode(body)[1]
        except (ValueError, RecursionError):
            end = len(body)
        calls.append(call_from_json(body[:end]))
        body = body[end:].lstrip("; \n")
    return Message("assistant", "", tuple(calls))


def _write_xml(call: ToolCall) -> str:
    pairs = () if isinstance(call.arguments, str) else call.arguments.items()
    body = "".join(f"<parameter={key}>\n{x if isinstance(x, str) else _json(x)}\n</parameter>\n" for key, x in pairs)
    return f"<tool_call>\n<function={call.name}>\n{body}</function>\n</tool_call>"


def _read_xml(text: str, tools: Sequence[Tool]) -> Message:
    message = read_move(text, tools)
    return Message("assistant", message.content, tuple(_call_from_xml(call, tools) for call in message.calls))


def _call_from_xml(call: ToolCall, tools: Sequence[Tool]) -> ToolCall:
    """Values come without quotes, so only the schema tells the text "7" from the number."""
    if call.name or not (found := re.fullmatch(r"<function=([^>]*)>(.*)</function>", str(call.arguments), re.DOTALL)):
        return call
    schemas: Any = next((tool.parameters.get("properties", {}) for tool in tools if tool.name == found[1]), {})
    pairs = _PARAMETER.findall(found[2])
    if _PARAMETER.sub("", found[2]).strip() or any("<parameter=" in text for _, text in pairs):  # one is not closed
        return ToolCall(found[1], found[2])
    arguments = {}
    for key, text in pairs:
        types = _types(schemas.get(key, {}))
        if text or not types or "string" in types:  # only text can be empty, so any other such value was left out
            arguments[key] = _typed(text, types)
    return ToolCall(found[1], arguments)


def _types(schema: Mapping[str, Any]) -> set[str]:
    """The JSON types that a schema names."""
    named = schema.get("type", [])
    return {named} if isinstance(named, str) else set(named).union(*map(_types, schema.get("anyOf", ())))


def _typed(text: str, types: set[str]) -> Any:
    if "string" in types and not ("null" in types and text in ("null", "None")):
        return text
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (ValueError, RecursionError):
        return text


PLAIN = ToolParser(_write_plain, read_move)
NATIVE = (
    ToolParser(_write_tagged, read_move),  # Qwen2.5, Qwen3, Hermes
    ToolParser(_write_xml, _read_xml),  # Qwen3-Coder, Qwen3.5, Nemotron 3
    ToolParser(_write_bare, _read_bare),  # Llama 3.1 and later
)
