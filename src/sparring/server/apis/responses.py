"""OpenAI's Responses, without its stored conversations."""

import time
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator, PositiveInt

from sparring.policies.base import ReplyOptions
from sparring.server.apis.base import Body, Items, Json, arguments_of, event, named_choice
from sparring.server.calls import Call, Refusal, Reply


class Responses(Body):
    input: Annotated[Items, BeforeValidator(lambda x: [{"role": "user", "content": x}] if isinstance(x, str) else x)]
    instructions: str | None = None
    max_output_tokens: PositiveInt | None = None
    tool_choice: str | Json | None = None
    text: Json | None = None
    previous_response_id: Any = None
    conversation: Any = None

    def call(self) -> Call:
        if self.previous_response_id or self.conversation:
            raise Refusal(400, "No conversation is stored here. Send the whole history as `input`.")
        choice = self.tool_choice
        options = ReplyOptions(
            max_tokens=self.max_output_tokens,
            temperature=self.temperature,
            tool_choice=named_choice(choice.get("name")) if isinstance(choice, dict) else choice,
            response_format=_response_format((self.text or {}).get("format")),
        )
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return Call.of(self.model, system + self.input, self.client_tools(("function",)), options, None)

    def response(self, reply: Reply) -> Json:
        cut = reply.finish_reason == "length"
        return {
            "id": f"resp_{reply.key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "error": None,
            "output": list(_items(reply)),
            "instructions": self.instructions,
            "parallel_tool_calls": True,
            "tool_choice": self.tool_choice or "auto",
            "tools": self.tools or [],
            "usage": {
                "input_tokens": reply.input_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": reply.output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": reply.input_tokens + reply.output_tokens,
            },
        }

    def events(self, reply: Reply) -> Iterator[str]:
        response = self.response(reply)
        begun: Json = response | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        events: list[tuple[str, Json]] = [("created", {"response": begun}), ("in_progress", {"response": begun})]
        for index, item in enumerate(response["output"]):
            events += [(kind, data | {"output_index": index}) for kind, data in _item_events(item)]
        events.append((response["status"], {"response": response}))
        for number, (kind, data) in enumerate(events):
            yield event({"type": f"response.{kind}", "sequence_number": number, **data})


def _response_format(wanted: Any) -> Json | None:
    """As Chat Completions has it."""
    match wanted:
        case {"type": "json_schema", **schema}:
            return {"type": "json_schema", "json_schema": schema}
        case {"type": "json_object"}:
            return {"type": "json_object"}
    return None


def _items(reply: Reply) -> Iterator[Json]:
    message = reply.message
    if message.content or not message.calls:
        part = {"type": "output_text", "text": message.content, "annotations": [], "logprobs": []}
        status = "incomplete" if reply.finish_reason == "length" else "completed"
        yield {"type": "message", "id": f"msg_{reply.key}", "role": "assistant", "status": status, "content": [part]}
    for index, call in enumerate(message.calls):
        yield {
            "type": "function_call",
            "id": reply.call_id("fc", index),
            "call_id": reply.call_id("call", index),
            "name": call.name,
            "arguments": arguments_of(call),
            "status": "completed",
        }


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    place = {"item_id": item["id"]}
    if item["type"] == "message":
        [part] = item["content"]
        place["content_index"] = 0
        yield "output_item.added", {"item": item | {"status": "in_progress", "content": []}}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield "output_text.delta", place | {"delta": part["text"], "logprobs": []}
        yield "output_text.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    else:
        yield "output_item.added", {"item": item | {"status": "in_progress", "arguments": ""}}
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {"name": item["name"], "arguments": item["arguments"]}
    yield "output_item.done", {"item": item}
