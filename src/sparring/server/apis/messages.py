"""Anthropic's Messages."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic import PositiveInt

from sparring.policies.base import ReplyOptions
from sparring.server.apis.base import Body, Items, Json, Stops, event, named_choice
from sparring.server.calls import Call, Refusal, Reply

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERRORS = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large"}


class Messages(Body):
    messages: Items
    max_tokens: PositiveInt
    system: str | list[Json] | None = None
    stop_sequences: Stops | None = None
    tool_choice: Json | None = None
    output_config: Json | None = None

    def call(self) -> Call:
        if self.messages[-1].get("role") == "assistant":
            raise Refusal(400, "A reply cannot be prefilled. End the conversation with a message of the user.")
        options = ReplyOptions(
            max_tokens=self.max_tokens,
            stop=tuple(self.stop_sequences or ()),
            temperature=self.temperature,
            tool_choice=_tool_choice(self.tool_choice),
            response_format=_response_format(self.output_config),
        )
        system = [{"role": "system", "content": self.system}] if self.system else []
        return Call.of(self.model, system + self.messages, self.client_tools((None, "custom")), options, None)

    def response(self, reply: Reply) -> Json:
        message = reply.message
        text: list[Json] = [{"type": "text", "text": message.content}] if message.content or not message.calls else []
        calls = [
            {"type": "tool_use", "id": reply.call_id("toolu", index), "name": call.name, "input": call.arguments}
            for index, call in enumerate(message.calls)
        ]
        stop_sequence = None if calls else reply.stop_sequence
        return {
            "id": f"msg_{reply.key}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": text + calls,
            "stop_reason": "stop_sequence" if stop_sequence else _STOP_REASONS[reply.finish_reason],
            "stop_sequence": stop_sequence,
            "usage": {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens},
        }

    def events(self, reply: Reply) -> Iterator[str]:
        response = self.response(reply)
        ending = {name: response[name] for name in ("stop_reason", "stop_sequence")}
        begun = {**response, **dict.fromkeys(ending), "content": [], "usage": response["usage"] | {"output_tokens": 0}}
        yield event({"type": "message_start", "message": begun})
        for index, block in enumerate(response["content"]):
            if block["type"] == "text":
                empty, delta = block | {"text": ""}, {"type": "text_delta", "text": block["text"]}
            else:
                empty = block | {"input": {}}
                delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
            yield event({"type": "content_block_start", "index": index, "content_block": empty})
            yield event({"type": "content_block_delta", "index": index, "delta": delta})
            yield event({"type": "content_block_stop", "index": index})
        yield event({"type": "message_delta", "delta": ending, "usage": response["usage"]})
        yield event({"type": "message_stop"})

    @staticmethod
    def error(refusal: Refusal) -> Json:
        kind = _ERRORS.get(refusal.status, "api_error" if refusal.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(refusal)}}


def _tool_choice(wanted: Any) -> Any:
    """As Chat Completions has it."""
    match wanted:
        case {"type": "tool", "name": name}:
            return named_choice(name)
        case {"type": "any"}:
            return "required"
        case {"type": "none"}:
            return "none"
    return None


def _response_format(config: Any) -> Json | None:
    """As Chat Completions has it."""
    match config:
        case {"format": {"schema": schema}}:
            return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    return None
