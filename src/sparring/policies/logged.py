"""A row's `messages` and reply, as they come from chat logs, in the form that a policy has them in play."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from sparring.errors import SparringError
from sparring.games import Message, Tool, ToolCall, read_move
from sparring.games.logged import as_messages
from sparring.games.messages import read_arguments
from sparring.policies.conversation import Conversation
from sparring.tables.cells import decoded
from sparring.tables.logs.log import field

_CALL = re.compile(r"^([\w.-]+)\((.*?)\)(?=\n[\w.-]+\(|\Z)", re.DOTALL | re.MULTILINE)  # as an imported action has it


def logged_conversation(row: Mapping[str, Any]) -> Conversation:
    tools = _tools(decoded(row.get("tools")) or [])
    messages = [
        read_move(message.content, tools) if message.role == "assistant" and not message.calls else message
        for message in as_messages(decoded(row["messages"]))
    ]
    rules = messages.pop(0).content if messages[0].role == "system" and len(messages) > 1 else ""
    return Conversation(rules, tuple(messages), tools)


def logged_reply(row: Mapping[str, Any], tools: Sequence[Tool]) -> Message:
    action, text = (None if row.get(name) is None else str(row[name]) for name in ("action", "response"))
    if action and text is not None and action not in text and (calls := _CALL.findall(action)):
        return Message("assistant", text, tuple(ToolCall(name, read_arguments(given)) for name, given in calls))
    return read_move((action or "") if text is None else text, tools)


def _tools(schemas: Any) -> tuple[Tool, ...]:
    listed = schemas if isinstance(schemas, list) else [schemas]
    functions = [decoded(field(schema, "function") or schema) for schema in listed]
    if not all(field(function, "name") for function in functions):
        raise SparringError("needs in 'tools' a list of functions, each with a 'name', as OpenAI's API takes them.")
    return tuple(map(_tool, functions))


def _tool(function: Mapping[str, Any]) -> Tool:
    parameters = decoded(function.get("parameters") or function.get("input_schema"))  # Anthropic's name for them
    return Tool(
        function["name"], function.get("description") or "", **({"parameters": parameters} if parameters else {})
    )
