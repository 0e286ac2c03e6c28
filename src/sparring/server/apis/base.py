"""What the three APIs have in common."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from sparring.games import ToolCall
from sparring.server.calls import Call, Refusal, Reply

Json = dict[str, Any]
Items = Annotated[list[Json], Field(min_length=1)]
Stops = Annotated[list[Annotated[str, Field(min_length=1)]], Field(max_length=16)]


class Body(BaseModel, ABC):
    """A request's body, which also writes its response. Clients send many fields that mean nothing here."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)
    model: str
    tools: list[Json] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    stream: bool | None = None

    @abstractmethod
    def call(self) -> Call:
        """Raises a Refusal for what it cannot do."""

    @abstractmethod
    def response(self, reply: Reply) -> Json: ...

    @abstractmethod
    def events(self, reply: Reply) -> Iterator[str]:
        """The response as server-sent events."""

    @staticmethod
    def error(refusal: Refusal) -> Json:
        """OpenAI's shape."""
        kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(refusal), "type": kind, "param": None, "code": refusal.code}}

    def client_tools(self, kinds: tuple[str | None, ...]) -> list[Json]:
        """The tools, which must be of the kinds that the client runs itself."""
        for tool in self.tools or ():
            if tool.get("type") not in kinds:
                raise Refusal(400, f"A tool of the type {tool.get('type')!r:.40} is not supported. Use a function.")
        return self.tools or []


def event(data: Json) -> str:
    """An event that is named after its data's `type`."""
    return f"event: {data['type']}\ndata: {json.dumps(data)}\n\n"


def arguments_of(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def named_choice(name: Any) -> Json:
    """The `tool_choice` of Chat Completions that asks for this tool."""
    return {"type": "function", "function": {"name": name}}
