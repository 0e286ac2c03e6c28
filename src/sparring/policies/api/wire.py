"""The JSON of the Chat Completions protocol: messages, replies and token usage."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from sparring.games import Message, ToolCall, View, read_move
from sparring.games.messages import read_arguments, write_action
from sparring.policies.api.address import hide
from sparring.policies.chat.conversation import Conversation, has_malformed_call, read_reply

_Count = Annotated[int, Field(ge=0, lt=2**31)] | None  # a larger figure is a counter that has wrapped around
_REASONING_FIELDS = {"reasoning", "reasoning_content", "reasoning_details"}
_FINISH_REASONS = {
    **dict.fromkeys(("stop", "stop_sequence", "eos", "eos_token", "end_turn", "complete"), "stop"),
    **dict.fromkeys(("tool_calls", "tool_call", "tool_use", "function_call"), "stop"),
    **dict.fromkeys(("length", "max_tokens", "model_length", "model_context_window_exceeded"), "length"),
    "function_call_filter: malformed_function_call": "malformed_call",
}
_BROKE_OFF = ("error", "abort", "insufficient_system_resource", "network_error")  # the server's failures


class _Details(BaseModel):
    cached_tokens: _Count = None
    reasoning_tokens: _Count = None


class Usage(BaseModel):
    """The tokens that a server bills. Cached tokens are part of the input, and reasoning tokens part of the output."""

    prompt_tokens: Annotated[int, Field(gt=0, lt=2**31)]  # a server that does not count may say 0
    completion_tokens: _Count = None
    total_tokens: _Count = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None

    @classmethod
    def read(cls, reported: Any) -> "Usage | None":
        """None where the figures are missing, or cannot be true."""
        try:
            usage = cls.model_validate(reported)
        except ValidationError:
            return None
        return None if usage.completion_tokens is None and usage.total_tokens is None else usage

    @property
    def output_tokens(self) -> int:
        """xAI and Gemini leave reasoning out of `completion_tokens`."""
        visible, reasoning = self.completion_tokens or 0, self._reported_reasoning
        return max(
            visible + reasoning if reasoning > visible else visible, (self.total_tokens or 0) - self.prompt_tokens
        )

    @property
    def hidden_tokens(self) -> int:
        """The output that is billed outside `completion_tokens`."""
        return self.output_tokens - (self.completion_tokens or 0)

    @property
    def reasoning_tokens(self) -> int:
        return max(self._reported_reasoning, self.hidden_tokens)

    @property
    def cached_tokens(self) -> int:
        return min((self.prompt_tokens_details or _Details()).cached_tokens or 0, self.prompt_tokens)

    @property
    def _reported_reasoning(self) -> int:
        return (self.completion_tokens_details or _Details()).reasoning_tokens or 0


def token_columns(usage: Usage | None) -> dict[str, int | None]:
    return {
        "input_tokens": usage.prompt_tokens if usage else None,
        "output_tokens": usage.output_tokens if usage else None,
        "cached_tokens": usage.cached_tokens if usage else 0,
        "reasoning_tokens": usage.reasoning_tokens if usage else 0,
    }


class _FunctionJSON(BaseModel):
    name: Any = None
    arguments: Any = None


class _ToolCallJSON(BaseModel, extra="allow"):
    function: _FunctionJSON = _FunctionJSON()


class _ReplyJSON(BaseModel, extra="allow"):
    content: str | list[dict[str, Any]] | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    refusal: str | None = None
    tool_calls: list[_ToolCallJSON] | None = None


class _Choice(BaseModel):
    message: _ReplyJSON = _ReplyJSON()
    finish_reason: str | None = None


@dataclass(frozen=True)
class _ReplyMessage(Message):
    """A reply in a conversation with tools, whose ids, signatures and reasoning the server may need to see again."""

    originals: Sequence[Mapping[str, Any]] = field(default=(), hash=False)
    reasoning: Mapping[str, Any] = field(default_factory=dict, hash=False)


class ChatCompletion(BaseModel):
    """What is used of a server's answer. Servers leave out, or set to null, almost any part."""

    choices: list[_Choice] = Field(min_length=1)
    usage: Annotated[Usage | None, BeforeValidator(Usage.read)] = None

    @classmethod
    def unusable(cls, text: str, finish_reason: str, usage: Usage | None = None) -> "ChatCompletion":
        """Stands for a reply that the server reported as an error, with what it quoted or said."""
        return cls(choices=[_Choice(message=_ReplyJSON(refusal=text), finish_reason=finish_reason)], usage=usage)

    @property
    def broke_off(self) -> bool:
        choice = self.choices[0]
        return choice.finish_reason.lower() in _BROKE_OFF if choice.finish_reason else not choice.model_fields_set

    def read(self, view: View, token_limit: int | None) -> tuple[str | None, Message, dict[str, Any]]:
        """The action (None if it is invalid), the reply as the history keeps it, and columns for its row."""
        said = self.choices[0].message
        text, native = _text(said.content), (said.tool_calls or []) if view.tools else []
        calls = [ToolCall(str(call.function.name or ""), read_arguments(call.function.arguments)) for call in native]
        refusal = said.refusal or _parts(said.content, "refusal")
        finish_reason = self._finish_reason(token_limit)
        if refusal and finish_reason == "stop":
            finish_reason = "refusal"
        spoken, _ = read_reply(text, None)
        action, thought = read_reply(text, view.actions)
        if calls and spoken is not None and view.actions is None:
            action = write_action(spoken, calls)
        if finish_reason != "stop" or not (spoken or calls):
            action = None
        made = read_move(action or "", view.tools)  # its calls are native, or written out as text
        if view.tools and has_malformed_call(made, view.tools):
            action, finish_reason = None, "malformed_call"
        reasoning = said.model_dump(include=_REASONING_FIELDS, exclude_none=True) if view.tools else {}
        reply = _ReplyMessage("assistant", spoken or "", reasoning=reasoning)
        if action is not None and made.calls:
            originals = [call.model_dump() for call in native] if len(native) == len(made.calls) else []
            reply = _ReplyMessage("assistant", made.content, made.calls, originals, reasoning)
        apart = next((x for x in (said.reasoning, said.reasoning_content) if x and isinstance(x, str)), "")
        columns = {
            "response": write_action("\n".join(filter(None, (text, refusal))), calls),
            "reasoning": apart or _parts(said.content, "thinking") or thought,
            "finish_reason": finish_reason,
        }
        return action, reply, columns

    def _finish_reason(self, token_limit: int | None) -> str:
        """A word that we do not know stays as it is. Where there is none, the count of tokens tells."""
        if reason := self.choices[0].finish_reason:
            return _FINISH_REASONS.get(reason.lower(), reason)
        return "length" if token_limit and self.usage and (self.usage.completion_tokens or 0) >= token_limit else "stop"


def to_send(conversation: Conversation) -> dict[str, Any]:
    """The `messages` and `tools` of a request."""
    sent: list[dict[str, Any]] = []
    unanswered: list[str] = []
    for message in _with_rules(conversation):
        role = "user" if message.role == "tool" and not unanswered else message.role
        if role == "assistant":
            sent.append(_reply_to_send(message, len(sent), {tool.name for tool in conversation.tools}))
            unanswered = [call["id"] for call in sent[-1].get("tool_calls", ())]
        elif role == "tool":
            sent.append({"role": role, "content": message.content, "tool_call_id": unanswered.pop(0)})
        elif sent and sent[-1]["role"] == role:  # many chat templates demand that the roles take turns
            sent[-1]["content"] += f"\n\n{message.content}"
        else:
            sent.append({"role": role, "content": message.content})
    if any("reasoning_content" in message for message in sent):  # DeepSeek then wants it on every reply
        sent = [{"reasoning_content": "", **x} if x["role"] == "assistant" else x for x in sent]
    tools = {"tools": [tool.schema() for tool in conversation.tools]} if conversation.tools else {}
    return {"messages": hide(sent, ""), **tools}


def to_store(conversation: Conversation, earlier: Sequence[dict[str, str]] = ()) -> list[dict[str, str]]:
    """The column `messages`. It reuses the objects in an `earlier` row's, so that an episode holds each once."""
    known = {(message["role"], message["content"]): message for message in earlier}
    texts = [(message.role, write_action(message.content, message.calls)) for message in _with_rules(conversation)]
    return [known.get((role, content)) or {"role": role, "content": content} for role, content in texts]


def _with_rules(conversation: Conversation) -> list[Message]:
    return [*([Message("system", conversation.rules)] if conversation.rules else []), *conversation.messages]


def _reply_to_send(message: Message, place: int, tools: set[str]) -> dict[str, Any]:
    """Servers refuse a history with an empty reply or a call with an odd name, which would cost the episode."""
    reasoning = getattr(message, "reasoning", {})
    if not message.calls:
        return {"role": "assistant", "content": message.content or "(no reply)", **reasoning}
    calls = []
    originals = getattr(message, "originals", None) or [{}] * len(message.calls)
    for index, (call, original) in enumerate(zip(message.calls, originals, strict=True)):
        arguments = json.dumps({} if isinstance(call.arguments, str) else dict(call.arguments), ensure_ascii=False)
        name = call.name if call.name in tools else re.sub(r"[^a-zA-Z0-9_-]", "_", call.name)[:64] or "unknown"
        function = {"name": name, "arguments": arguments}
        named = {"id": original.get("id") or f"c{place:05}{index:03}", "type": "function", "function": function}
        calls.append({**original, **named})
    return {"role": "assistant", "content": message.content, "tool_calls": calls, **reasoning}


def _text(content: Any) -> str:
    return content if isinstance(content, str) else _parts(content, "text")


def _parts(content: Any, kind: str) -> str:
    """The text in a list's parts of this type. Mistral's thinking is a list of parts again."""
    parts = content if isinstance(content, list) else []
    chosen = [part for part in parts if isinstance(part, dict) and part.get("type") == kind]
    return "".join(_text(part.get(kind) or part.get("text")) for part in chosen)
