"""A row's `messages` and reply, as they come from chat logs, in the form that a policy has them in play."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from sparring.errors import SparringError
from sparring.games import Message, Tool, ToolCall, read_move
from sparring.games.messages import read_arguments
from sparring.policies.conversation import Conversation
from sparring.tables.logs.conversation import text_of
from sparring.tables.logs.log import decoded, field

_ROLES: dict[Any, Any] = {"developer": "system", "function": "tool"}
_ROLES |= {role: role for role in ("system", "user", "assistant", "tool")}
_CALL = re.compile(r"^([\w.-]+)\((.*?)\)(?=\n[\w.-]+\(|\Z)", re.DOTALL | re.MULTILINE)  # as an imported action has it


def logged_conversation(row: Mapping[str, Any]) -> Conversation:
    given, tools = decoded(row["messages"]), _tools(decoded(row.get("tools")) or [])
    if not isinstance(given, list) or not all(field(message, "role") in _ROLES for message in given):
        raise SparringError("needs in 'messages' a list, each with the 'role' system, user, assistant or tool.")
    messages = [_message(decoded(message), tools) for message in given]
    rules = messages.pop(0).content if messages[0].role == "system" and len(messages) > 1 else ""
    return Conversation(rules, tuple(messages), tools)


def logged_reply(row: Mapping[str, Any], tools: Sequence[Tool]) -> Message:
    action, text = (None if row.get(name) is None else str(row[name]) for name in ("action", "response"))
    if action and text is not None and action not in text and (calls := _CALL.findall(action)):
        return Message("assistant", text, tuple(_call(*call) for call in calls))
    return read_move((action or "") if text is None else text, tools)


def _message(message: dict[str, Any], tools: Sequence[Tool]) -> Message:
    if (role := _ROLES[message["role"]]) != "assistant":
        return Message(role, text_of(message))
    functions = [field(call, "function") or call for call in decoded(message.get("tool_calls")) or ()]
    calls = tuple(_call(field(function, "name"), field(function, "arguments")) for function in functions)
    return Message(role, text_of(message), calls) if calls else read_move(text_of(message), tools)


def _call(name: Any, arguments: Any) -> ToolCall:
    return ToolCall(str(name or ""), read_arguments(_filled(arguments)))


def _tools(schemas: Any) -> tuple[Tool, ...]:
    listed = schemas if isinstance(schemas, list) else [schemas]
    functions = [_filled(decoded(field(schema, "function") or schema)) for schema in listed]
    if not all(field(function, "name") for function in functions):
        raise SparringError("needs in 'tools' a list of functions, each with a 'name', as OpenAI's API takes them.")
    return tuple(Tool(**{key: x[key] for key in ("name", "description", "parameters") if key in x}) for x in functions)


def _filled(value: Any) -> Any:
    """Without the empty keys that Arrow gives an object when another in its column has them."""
    if isinstance(value, dict):
        return {key: _filled(x) for key, x in value.items() if x is not None}
    return [_filled(x) for x in value] if isinstance(value, list) else value
