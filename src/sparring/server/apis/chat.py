"""OpenAI's Chat Completions."""

import json
import time
from collections.abc import Iterator
from typing import Annotated

from pydantic import BeforeValidator, PositiveInt

from sparring.policies.base import ReplyOptions
from sparring.server.apis.base import Body, Items, Json, Stops, arguments_of
from sparring.server.calls import Call, Refusal, Reply


class ChatCompletions(Body):
    messages: Items
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: Annotated[Stops | None, BeforeValidator(lambda x: [x] if isinstance(x, str) else x)] = None
    tool_choice: str | Json | None = None
    response_format: Json | None = None
    seed: int | None = None
    n: PositiveInt | None = None
    logprobs: bool | None = None
    functions: list[Json] | None = None
    stream_options: Json | None = None

    def call(self) -> Call:
        if (self.n or 1) > 1:
            raise Refusal(400, "`n` above 1 is not supported. Send that many requests at once: they are batched.")
        if self.logprobs:
            raise Refusal(400, "`logprobs` is not supported.")
        if self.functions:
            raise Refusal(400, "`functions` is not supported. Give them as `tools`.")
        options = ReplyOptions(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=tuple(self.stop or ()),
            temperature=self.temperature,
            tool_choice=self.tool_choice,
            response_format=self.response_format,
        )
        return Call.of(self.model, self.messages, self.client_tools(("function",)), options, self.seed)

    def response(self, reply: Reply) -> Json:
        choice = {"index": 0, "message": _message(reply), "logprobs": None, "finish_reason": reply.finish_reason}
        return self._head(reply, "chat.completion") | {"choices": [choice], "usage": _usage(reply)}

    def events(self, reply: Reply) -> Iterator[str]:
        delta = _message(reply)
        for index, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = index
        chunks: list[Json] = [
            {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": reply.finish_reason}]},
        ]
        if (self.stream_options or {}).get("include_usage"):
            chunks.append({"choices": [], "usage": _usage(reply)})
        for chunk in chunks:
            yield f"data: {json.dumps(self._head(reply, 'chat.completion.chunk') | chunk)}\n\n"
        yield "data: [DONE]\n\n"

    def _head(self, reply: Reply, kind: str) -> Json:
        return {"id": f"chatcmpl-{reply.key}", "object": kind, "created": int(time.time()), "model": self.model}


def _message(reply: Reply) -> Json:
    message: Json = {"role": "assistant", "content": reply.message.content}
    if reply.message.calls:
        message["content"] = reply.message.content or None
        message["tool_calls"] = [
            {
                "id": reply.call_id("call", index),
                "type": "function",
                "function": {"name": call.name, "arguments": arguments_of(call)},
            }
            for index, call in enumerate(reply.message.calls)
        ]
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    return message


def _usage(reply: Reply) -> Json:
    read, written = reply.input_tokens, reply.output_tokens
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
