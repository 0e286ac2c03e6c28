"""Conversations and replies in the JSON of the chat-completions protocol."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, Field, NonNegativeInt

from sparring.games import Message, ToolCall, View, read_move
from sparring.games.messages import read_arguments, write_move
from sparring.policies.conversation import Conversation, read_reply

_REASONING_FIELDS = {"reasoning", "reasoning_content", "reasoning_details"}
_UNFINISHED = ("length", "content_filter")


class _Function(BaseModel):
    name: str | None = None
    arguments: Any = None


class _Call(BaseModel, extra="allow"):
    function: _Function


class _Said(BaseModel, extra="allow"):
    content: str | list[dict[str, Any]] | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: list[_Call] | None = None


class _Choice(BaseModel):
    message: _Said
    finish_reason: str | None = None


class _Details(BaseModel):
    cached_tokens: NonNegativeInt | None = None
    reasoning_tokens: NonNegativeInt | None = None


class _Usage(BaseModel):
    prompt_tokens: NonNegativeInt | None = None
    completion_tokens: NonNegativeInt | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


@dataclass(frozen=True)
class _Calling(Message):
    """A reply with tool calls, whose ids, signatures and reasoning the server may need to see again."""

    originals: Sequence[Mapping[str, Any]] = field(default=(), hash=False)
    reasoning: Mapping[str, Any] = field(default_factory=dict, hash=False)


class Completion(BaseModel):
    """What is used of a server's answer. Servers leave out, or set to null, almost any part."""

    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None

    def tokens(self) -> dict[str, int | None]:
        """Cached tokens are part of the input, and reasoning tokens part of the output."""
        usage = self.usage or _Usage()
        return {
            "input_tokens": usage.prompt_tokens,
            "output_tokens": usage.completion_tokens,
            "cached_tokens": (usage.prompt_tokens_details or _Details()).cached_tokens or 0,
            "reasoning_tokens": (usage.completion_tokens_details or _Details()).reasoning_tokens or 0,
        }

    def read(self, view: View) -> tuple[str | None, Message, dict[str, Any]]:
        """The move (None if it is invalid), the reply as the history keeps it, and columns for its row."""
        said, finish_reason = self.choices[0].message, self.choices[0].finish_reason
        text, native = _text(said.content), (said.tool_calls or []) if view.tools else []
        calls = [ToolCall(call.function.name or "", read_arguments(call.function.arguments)) for call in native]
        spoken, _ = read_reply(text, None)
        move, thought = read_reply(text, view.actions)
        if calls and spoken is not None and view.actions is None:
            move = write_move(spoken, calls)
        if finish_reason in _UNFINISHED or not (spoken or calls):
            move = None
        reply = Message("assistant", spoken or "")
        if move is not None and (made := read_move(move, view.tools)).calls:  # native, or written out as text
            originals = [call.model_dump() for call in native] if len(native) == len(made.calls) else []
            reasoning = said.model_dump(include=_REASONING_FIELDS, exclude_none=True)
            reply = _Calling("assistant", made.content, made.calls, originals, reasoning)
        apart = next((x for x in (said.reasoning, said.reasoning_content) if x and isinstance(x, str)), "")
        columns = {"response": write_move(text, calls), "reasoning": apart or thought, "finish_reason": finish_reason}
        return move, reply, columns


def to_send(conversation: Conversation) -> dict[str, Any]:
    """The `messages` and `tools` of a request."""
    sent: list[dict[str, Any]] = []
    unanswered: list[str] = []
    for message in _with_rules(conversation):
        role = "user" if message.role == "tool" and not unanswered else message.role
        if role == "assistant":
            sent.append(_reply_to_send(message, len(sent)))
            unanswered = [call["id"] for call in sent[-1].get("tool_calls", ())]
        elif role == "tool":
            sent.append({"role": role, "content": message.content, "tool_call_id": unanswered.pop(0)})
        elif sent and sent[-1]["role"] == role:  # many chat templates demand that the roles take turns
            sent[-1]["content"] += f"\n\n{message.content}"
        else:
            sent.append({"role": role, "content": message.content})
    return {"messages": sent} | ({"tools": [t.schema() for t in conversation.tools]} if conversation.tools else {})


def to_store(conversation: Conversation) -> list[dict[str, str]]:
    return [{"role": m.role, "content": write_move(m.content, m.calls)} for m in _with_rules(conversation)]


def _with_rules(conversation: Conversation) -> list[Message]:
    return [*([Message("system", conversation.rules)] if conversation.rules else []), *conversation.messages]


def _reply_to_send(message: Message, place: int) -> dict[str, Any]:
    """Servers refuse a history with an empty reply, a nameless call, or arguments that are not JSON."""
    if not message.calls:
        return {"role": "assistant", "content": message.content or "(no reply)"}
    calls = []
    originals = getattr(message, "originals", None) or [{}] * len(message.calls)
    for index, (call, original) in enumerate(zip(message.calls, originals, strict=True)):
        arguments = json.dumps({} if isinstance(call.arguments, str) else dict(call.arguments), ensure_ascii=False)
        function = {"name": call.name or "unknown", "arguments": arguments}
        named = {"id": original.get("id") or f"c{place:05}{index:03}", "type": "function", "function": function}
        calls.append({**original, **named})
    return {"role": "assistant", "content": message.content, "tool_calls": calls, **getattr(message, "reasoning", {})}


def _text(content: str | list[dict[str, Any]] | None) -> str:
    if isinstance(content, list):
        return "".join(str(part.get("text") or "") for part in content if part.get("type") == "text")
    return content or ""
