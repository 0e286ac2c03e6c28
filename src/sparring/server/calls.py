"""A call of the endpoint and its reply, in one form for every API, and their way to and from a policy."""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.core.seeding import derive
from sparring.games import Message, View, read_move
from sparring.games.tasks.views import chat_view
from sparring.policies.base import STOP_SEQUENCE, Decision, ReplyOptions
from sparring.policies.chat.conversation import has_malformed_call, logged_conversation
from sparring.policies.chat.parsers import split_reasoning


class Refusal(Exception):
    """A request gets this HTTP status and message, in its API's own error shape."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class _Parameters(BaseModel):
    properties: dict[str, dict[str, Any]] = {}
    required: list[str] = []
    definitions: dict[str, Any] = Field({}, alias="$defs")


class _ToolSchema(BaseModel):
    """What prompts and parsers rely on."""

    name: str
    description: str
    parameters: _Parameters


@dataclass(frozen=True)
class Reply:
    """What the client gets.

    Attributes:
        key: Makes its id and those of its tool calls. It comes from the seed, as an agent may put them in a prompt.
        stop_sequence: The text of `stop` that ended it, if one did.
        valid: It is not malformed, nor cut short other than at the client's own limit.
    """

    key: str
    message: Message
    reasoning: str
    finish_reason: Literal["stop", "length", "tool_calls"]
    stop_sequence: str | None
    input_tokens: int
    output_tokens: int
    valid: bool

    def call_id(self, prefix: str, index: int) -> str:
        return f"{prefix}_{self.key}{index}"


@dataclass(eq=False, kw_only=True)
class Pending:
    """A request that another thread answers.

    Attributes:
        abandoned: Its client has hung up before the reply came.
    """

    reply: Future[Any] = field(default_factory=Future)
    abandoned: bool = False

    def refuse(self, refusal: Refusal) -> None:
        if not self.reply.done():
            self.reply.set_exception(refusal)


@dataclass(eq=False)
class Call(Pending):
    """One request for a `Reply`."""

    model: str
    view: View
    options: ReplyOptions
    seed: int | None = None

    @classmethod
    def of(cls, model: str, messages: list[Any], tools: list[Any], options: ReplyOptions, seed: int | None) -> "Call":
        """It is read as a transcript is for SFT, so both give the model the same prompt."""
        try:
            conversation = logged_conversation({"messages": messages, "tools": tools})
            for tool in conversation.tools:
                _ToolSchema.model_validate(vars(tool))
        except SparringError as error:
            raise Refusal(400, f"The request {error}") from error
        except ValidationError as error:
            raise Refusal(400, f"A tool's {registry.explain(error):.300}") from error
        except (TypeError, AttributeError) as error:
            raise Refusal(400, f"A message or a tool has a field of the wrong type: {error}.") from error
        said, rules = conversation.messages, f"{conversation.rules}\n\n{_describe(options.response_format)}".strip()
        if len(said) == 1 and said[0].role == "system":  # no chat template can answer that
            said = (Message("user", said[0].content),)
        return cls(model, chat_view(rules, said, conversation.tools), options, seed)

    def asks_the_same(self, other: "Call") -> bool:
        return (self.model, self.view, self.options) == (other.model, other.view, other.options)

    def answer(self, decision: Decision, seed: int) -> Reply | None:
        """Give the client the policy's decision. Returns the reply, or None if the client got an error."""
        if decision.error is not None:
            self.refuse(Refusal(503, decision.error))
        elif decision.truncated is not None:
            self.refuse(Refusal(400, decision.truncated, "context_length_exceeded"))
        else:
            self.reply.set_result(self._reply(decision, seed))
            return self.reply.result()
        return None

    def _reply(self, decision: Decision, seed: int) -> Reply:
        """A reply that was cut or cannot be read is passed on as text, as any server would. The client decides."""
        columns, tools = decision.columns, self.view.tools
        response, reasoning = columns.get("response") or "", columns.get("reasoning") or ""
        message = read_move(str(decision.action or ""), tools)
        valid = decision.action is not None and not (tools and has_malformed_call(message, tools))
        if not valid:
            _, answer = split_reasoning(response or str(decision.action or ""))
            message = Message("assistant", "" if answer is None or answer.strip() == reasoning else answer.strip())
        cut, written = columns.get("finish_reason") == "length", _count(columns, "tokens", "output_tokens")
        stops = self.options.stop if columns.get("finish_reason") == STOP_SEQUENCE else ()
        return Reply(
            key=f"{derive(seed, len(self.view.messages)):016x}",
            message=message,
            reasoning=reasoning,
            finish_reason="length" if cut else "tool_calls" if message.calls else "stop",
            stop_sequence=max(stops, key=response.rfind, default=None),
            input_tokens=_count(columns, "prompt_tokens", "input_tokens"),
            output_tokens=written,
            valid=valid or (cut and written == self.options.max_tokens),
        )


class Memories:
    """The policy's memory after each reply, for the later calls that go on from that reply.

    With it the model sees its reply as it wrote it, token for token and with its reasoning, however the client has
    spelt the arguments of its tool calls. A conversation that was rewritten finds none, and is rendered as it stands.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._after: dict[bytes, Any] = {}  # by the conversation up to and including a reply

    def recall(self, call: Call) -> Any:
        *earlier, _ = _digests(call, call.view.messages)
        return next((self._after[digest] for digest in reversed(earlier) if digest in self._after), None)

    def keep(self, call: Call, reply: Reply, decision: Decision) -> None:
        if decision.action is not None and reply.valid:
            *_, digest = _digests(call, [*call.view.messages, reply.message])
            self._after.pop(digest, None)
            self._after[digest] = decision.memory
            if len(self._after) > self._capacity:
                del self._after[next(iter(self._after))]


def _digests(call: Call, messages: Sequence[Message]) -> Iterator[bytes]:
    """A hash of the conversation up to each message."""
    digest = sha256(repr((call.model, call.view.rules, call.view.tools)).encode())
    for message in messages:
        text = message.content.strip() if message.role == "assistant" else message.content
        calls = [(made.name, made.arguments) for made in message.calls]
        digest.update(json.dumps([message.role, text, calls], sort_keys=True).encode())
        yield digest.digest()


def _count(columns: Any, tokens: str, number: str) -> int:
    """A local model's row has the tokens themselves, and an API's their number."""
    return len(columns.get(tokens, ())) or columns.get(number) or 0


def _describe(response_format: Any) -> str:
    """Constrained decoding would change the distribution that is trained, so a model is only told of the format."""
    match response_format:
        case {"json_schema": {"schema": schema}}:
            return f"Reply with nothing but JSON that fits this schema: {json.dumps(schema, ensure_ascii=False)}"
        case {"type": "json_object"}:
            return "Reply with nothing but a JSON object."
    return ""
