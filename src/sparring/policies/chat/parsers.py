"""Reasoning parsers and tool parsers: how each model family marks its thoughts and its tool calls in a reply."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from sparring.games import Message, Tool, ToolCall, read_move
from sparring.games.messages import call_from_json

_PARAMETER = re.compile(r"<parameter=([^>]*)>\n?(.*?)\n?</parameter>", re.DOTALL)


class Delimiters(NamedTuple):
    """One format of reasoning, spelt as its chat templates write it.

    Attributes:
        open: Begins a thought.
        close: Ends it. Where thought and answer are messages of their own, this is the answer's header.
        bridge: What then comes between the thought and that header.
    """

    open: str
    close: str
    bridge: str = ""

    @property
    def closing(self) -> str:
        """Leads from a thought to the answer."""
        return self.bridge + self.close if self.bridge else f"\n{self.close}\n\n"

    def is_open(self, text: str) -> bool:
        return self.open.strip() in text.rpartition(self.close.strip())[2]


DELIMITERS = (
    Delimiters("<think>", "</think>"),  # Qwen, DeepSeek, GLM, Nemotron, OLMo
    Delimiters("<thought>", "</thought>"),  # EXAONE Deep, Gemini
    Delimiters("[THINK]", "[/THINK]"),  # Mistral
    Delimiters("<|channel>thought\n", "<channel|>"),  # Gemma 4
    Delimiters("<seed:think>", "</seed:think>"),  # Seed-OSS
    Delimiters("◁think▷", "◁/think▷"),  # Kimi
    Delimiters("<|START_THINKING|>", "<|END_THINKING|>"),  # Command A
    *(  # gpt-oss, of whose channels only the final one is for others to read
        Delimiters(f"<|channel|>{channel}", "<|channel|>final<|message|>", "<|end|><|start|>assistant")
        for channel in ("analysis<|message|>", "analysis to=", "commentary")
    ),
    Delimiters(" to=self<|message|>", " to=user<|message|>", "<|eom|><|start|>assistant"),  # Muse
    Delimiters("<|content_thinking|>", "<|content_text|>", "<|end_message|><|message_model|>"),  # Inkling
)


def delimiters_of(text: str, actions: Collection[str] = ()) -> Delimiters | None:
    """The format of the first delimiter in a reply. Any other is mere text, and so is an action such as [THINK]."""
    marked = {f"[{action}]" for action in actions}
    by_position: dict[int, Delimiters] = {}
    for delimiters in DELIMITERS:
        for mark in (delimiters.open.strip(), delimiters.close.strip()):
            if mark in text and delimiters.open not in marked:
                by_position.setdefault(text.index(mark), delimiters)
    return by_position[min(by_position)] if by_position else None


def open_thought(text: str) -> Delimiters | None:
    """The format of the thought that this much of a reply leaves open, if it does."""
    delimiters = delimiters_of(text)
    return delimiters if delimiters and delimiters.is_open(text) else None


def split_reasoning(text: str, actions: Collection[str] = ()) -> tuple[str, str | None]:
    """A reply's reasoning, and its answer, which is None if a thought is never closed.

    A thought needs no opening delimiter, since a chat template may have written that into the prompt.
    """
    delimiters = delimiters_of(text, actions)
    if not delimiters:
        return "", text
    thought, _, answer = text.rpartition(delimiters.close.strip())
    unclosed = delimiters.is_open(text)
    thought = (text if unclosed else thought).replace(delimiters.open.strip(), "").replace(delimiters.close, "")
    return thought.strip().removesuffix(delimiters.bridge).strip(), None if unclosed else answer


class ToolParser(NamedTuple):
    """One format of tool calls, in both directions."""

    format_call: Callable[[ToolCall], str]
    parse: Callable[[str, Sequence[Tool]], Message]


def describe_tools(tools: Sequence[Tool]) -> str:
    """The tools as plain text, for a chat template that takes none. `PLAIN` calls take a third of JSON's tokens."""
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


def _format_plain(call: ToolCall) -> str:
    if isinstance(call.arguments, str):
        return call.name + call.arguments
    return f"{call.name}({', '.join(f'{key}={_json(value)}' for key, value in call.arguments.items())})"


def _format_tagged(call: ToolCall) -> str:
    return f"<tool_call>\n{_json({'name': call.name, 'arguments': call.arguments})}\n</tool_call>"


def _format_bare(call: ToolCall) -> str:
    return _json({"name": call.name, "parameters": call.arguments})


def _parse_bare(text: str, tools: Sequence[Tool]) -> Message:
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


def _format_xml(call: ToolCall) -> str:
    pairs = () if isinstance(call.arguments, str) else call.arguments.items()
    body = "".join(f"<parameter={key}>\n{x if isinstance(x, str) else _json(x)}\n</parameter>\n" for key, x in pairs)
    return f"<tool_call>\n<function={call.name}>\n{body}</function>\n</tool_call>"


def _parse_xml(text: str, tools: Sequence[Tool]) -> Message:
    message = read_move(text, tools)
    return Message("assistant", message.content, tuple(_call_from_xml(call, tools) for call in message.calls))


def _call_from_xml(call: ToolCall, tools: Sequence[Tool]) -> ToolCall:
    """Values come without quotes, so only the schema tells the text "7" from the number."""
    found = re.fullmatch(r"<function=([^>]*)>(.*)</function>", str(call.arguments), re.DOTALL)
    if call.name or not found:
        return call
    name, body = found.groups()
    schemas: Any = next((tool.parameters.get("properties", {}) for tool in tools if tool.name == name), {})
    pairs = _PARAMETER.findall(body)
    if _PARAMETER.sub("", body).strip() or any("<parameter=" in text for _, text in pairs):  # one is not closed
        return ToolCall(name, body)
    arguments = {}
    for key, text in pairs:
        types = _types(schemas.get(key, {}))
        if text or not types or "string" in types:  # only text can be empty, so any other such value was left out
            arguments[key] = _typed(text, types)
    return ToolCall(name, arguments)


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


PLAIN = ToolParser(_format_plain, read_move)
NATIVE = (
    ToolParser(_format_tagged, read_move),  # Qwen2.5, Qwen3, Hermes
    ToolParser(_format_xml, _parse_xml),  # Qwen3-Coder, Qwen3.5, Nemotron 3
    ToolParser(_format_bare, _parse_bare),  # Llama 3.1 and later
)
