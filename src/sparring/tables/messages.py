"""The one reader of conversations, which gives every dialect's messages the form of OpenAI's chat API.

It reads that form, which stays as it is, and those of OpenAI's Responses API, Anthropic, ShareGPT, LLaMA-Factory,
ms-swift, tau2-bench and Inspect. What it does not know is an error, as it may be the model's own action.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from sparring.core.errors import SparringError
from sparring.tables.cells import decoded

ChatMessage = dict[str, Any]

_CALL = "tool_call"  # the role of a message whose content is the model's call, as JSON
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "function_response", "ipython"), "tool"),
    **dict.fromkeys(("tool_call", "function_call"), _CALL),
}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("reasoning", "thinking", "redacted_thinking")
_MEDIA_PARTS = ("image", "audio", "video", "file", "document")  # also as in image_url and input_image
_WEIGHTS = ("weight", "loss_weight", "loss_scale", "loss", "step_loss_mask", "train", "training", "trainable")


def is_chat(value: Any) -> bool:
    """Whether it is meant as a list of messages, even if it has a role or a part that we do not know."""
    items = [decoded(item) for item in value] if isinstance(value, list | tuple) else []
    return all(isinstance(item, Mapping) for item in items) and any(map(_is_message, items))


def _is_message(item: Mapping[str, Any]) -> bool:
    return "role" in item or {"from", "value"} <= item.keys() or item.get("type") in ("function_call", "reasoning")


def read_messages(items: Any) -> list[ChatMessage]:
    """Each has the role system, user, assistant or tool. A reply that was logged in pieces becomes one message."""
    if not isinstance(items, list | tuple) or not all(isinstance(decoded(item), Mapping) for item in items):
        raise SparringError("has no list of messages, each with a 'role'.")
    messages: list[ChatMessage] = []
    goes_on = False
    for item in map(decoded, items):
        for message, is_piece in _read(item):
            if (is_piece or goes_on) and messages and messages[-1]["role"] == message["role"] == "assistant":
                message = _joined(messages.pop(), message)
            messages.append(message)
            goes_on = is_piece
    return messages


def text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    if isinstance(content, list) and _are_parts(content):
        return "".join(part if isinstance(part, str) else part.get("text") or "" for part in content)
    return json.dumps(content, ensure_ascii=False, default=str) if isinstance(content, list | dict) else _text(content)


def media_in(message: Mapping[str, Any]) -> list[str]:
    """The types of its parts that are not text."""
    content = message.get("content")
    parts = content if isinstance(content, list) else []
    return [part["type"] for part in parts if isinstance(part, Mapping) and _is_media(part.get("type"))]


def calls_of(message: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Each call's name, and its arguments as an object or as JSON text."""
    return [(call["function"]["name"], call["function"].get("arguments")) for call in message.get("tool_calls") or ()]


def weight_of(message: Mapping[str, Any]) -> float:
    """How much a reply is to be learnt. At 0 it is only context."""
    if message.get("masked"):
        return 0.0
    weight = 1.0
    for key in (key for key in _WEIGHTS if message.get(key) is not None):
        try:
            weight *= float(message[key])
        except (TypeError, ValueError):
            raise SparringError(f"has the {key} {message[key]!r:.40} on a reply. Write 0 or 1.") from None
    return weight


def _read(item: Mapping[str, Any]) -> Iterator[tuple[ChatMessage, bool]]:
    """An item's messages, each with whether it is a mere piece of a reply."""
    match item:
        case {"role": str()}:
            yield from _with_role(item)
        case {"from": role, "value": content}:
            yield from _with_role({"role": role, "content": content} | _without(item, "from", "value"))
        case {"type": "function_call"}:
            yield {"role": "assistant", "content": None, "tool_calls": [_call(item)]}, True
        case {"type": "function_call_output"}:
            yield from _with_role({"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")})
        case {"type": "reasoning"}:
            parts = item.get("content") or item.get("summary") or []
            yield {"role": "assistant", "content": None, "reasoning_content": text_of({"content": parts})}, True
        case {"type": kind}:
            raise SparringError(f"has an item of the unknown type {kind!r:.40}.")
        case _:
            raise SparringError(f"has {item!r:.60} among its messages, where each needs a 'role'.")


def _with_role(item: Mapping[str, Any]) -> Iterator[tuple[ChatMessage, bool]]:
    role = _ROLES.get(str(item["role"]).strip().lower())
    if not role:
        raise SparringError(f"has the unknown role {item['role']!r:.40}. Use system, user, assistant or tool.")
    others = item.keys() & {"text", "parts", "value", "message"}
    if others and "content" not in item:
        raise SparringError(f"has a message with {min(others)!r} in place of 'content'. Rename it.")
    if role == _CALL:
        calls = decoded(_text(item.get("content")).strip() if isinstance(item.get("content"), str) else item["content"])
        calls = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
        yield {**item, "role": "assistant", "content": None, "tool_calls": calls}, True
        return
    message = {**item, "role": role}
    calls = decoded(item.get("tool_calls")) or ([item["function_call"]] if item.get("function_call") else None)
    if calls:
        message = _without(message, "function_call") | {"tool_calls": [*map(_call, _as_list(calls))]}
    elif "tool_calls" in message and isinstance(message["tool_calls"], str):
        message["tool_calls"] = None
    for key in ("reasoning", "thinking"):
        if isinstance(item.get(key), str) and not message.get("reasoning_content"):
            message["reasoning_content"] = message.pop(key)
    if not item.get("content") and (said := item.get("refusal") or _error_of(item)):
        message["content"] = said
    weight_of(message)
    yield from ((own, False) for own in _with_plain_parts(message))


def _error_of(item: Mapping[str, Any]) -> str | None:
    """Inspect keeps what a failing tool told the model apart from its content."""
    error = item.get("error")
    return error.get("message") if isinstance(error, Mapping) else None


def _with_plain_parts(message: ChatMessage) -> Iterator[ChatMessage]:
    """With only text and media as its parts. Tools' results that it holds come first, as messages of their own."""
    content = message.get("content")
    content = [content] if isinstance(content, Mapping) and message["role"] != "tool" else content
    if not isinstance(content, list) or not content or (message["role"] == "tool" and not _are_parts(content)):
        yield message
        return
    kept: list[Any] = []
    results: list[ChatMessage] = []
    for part in content:
        match part:
            case str() | {"type": "text", "text": str()}:
                kept.append(part)
            case {"type": "tool_use" | "tool_call" | "function_call"}:
                message["tool_calls"] = [*(message.get("tool_calls") or ()), _call(part.get("value") or part)]
            case {"type": "tool_result"}:
                result = {"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
                results += _with_plain_parts(result)
            case {"type": kind} if kind in _REASONING_PARTS:
                message["reasoning_content"] = _text(message.get("reasoning_content")) + _text(_words(part))
            case {"type": kind} if _is_media(kind):
                kept.append(part)
            case Mapping() if part.get("type", "text") in _TEXT_PARTS and _words(part) is not None:
                kept.append({"type": "text", "text": _text(_words(part))})
            case _:
                raise SparringError(f"has a part of a message that is not known: {part!r:.80}.")
    yield from results
    if kept or not results:
        yield message | {"content": kept or None}


def _are_parts(content: list[Any]) -> bool:
    """A tool's result may be any list."""
    kinds = [part.get("type") if isinstance(part, Mapping) else None for part in content]
    known = (*_TEXT_PARTS, "summary_text", "reasoning_text")
    return not content or any(kind in known or _is_media(kind) for kind in kinds)


def _is_media(kind: Any) -> bool:
    return isinstance(kind, str) and kind.removeprefix("input_").removesuffix("_url") in _MEDIA_PARTS


def _words(part: Mapping[str, Any]) -> Any:
    return next((part[key] for key in ("text", "value", part.get("type", "")) if part.get(key) is not None), None)


def _call(written: Any) -> dict[str, Any]:
    call = decoded(written)
    match call:
        case {"function": {"name": str()}}:
            return dict(call)
        case {"function": str(name)} | {"name": str(name)}:
            arguments = next((call[key] for key in ("arguments", "input", "parameters", "args") if key in call), None)
            call_id = call.get("call_id") or call.get("id")
            named = {"id": call_id} if call_id else {}
            return named | {"type": "function", "function": {"name": name, "arguments": arguments}}
    raise SparringError(f"has the tool call {written!r:.80}, where an object with a 'name' and 'arguments' is needed.")


def _joined(first: ChatMessage, second: ChatMessage) -> ChatMessage:
    joined = first | second | {"content": text_of(first) + text_of(second) or None}
    for key in ("tool_calls", "reasoning_content"):
        if own := [message[key] for message in (first, second) if message.get(key)]:
            joined[key] = own[0] + own[1] if len(own) == 2 else own[0]
    return joined


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text(value: Any) -> str:
    return "" if value is None else str(value)


def _without(item: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in item.items() if key not in keys}
