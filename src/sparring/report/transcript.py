"""An episode's rows as a transcript: what is new in each turn, and each tool's result beside its call.

Every row holds the whole conversation that its agent was shown, in `messages` or, bit by bit, in `view`. A turn shows
what that adds to an earlier turn's. Where it does not just add, the turn has a `note` that says so.
"""

import json
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from sparring.core.errors import SparringError
from sparring.games import Message, Tool, ToolCall, read_move
from sparring.games.messages import read_arguments
from sparring.policies.chat.conversation import logged_reply
from sparring.policies.chat.parsers import split_reasoning
from sparring.report.text import counted
from sparring.tables.cells import decoded
from sparring.tables.messages import ChatMessage, calls_of, media_in, read_messages, text_of

COLUMNS = ("messages", "final_messages", "call_ids", "view", "tools", "legal")  # read beside a turn's texts
Row = Mapping[str, Any]
Shown = dict[str, Any]  # a message or a turn, as the page has it

_TAGGED = (Tool(""),)  # with any tool at all, `read_move` reads tagged calls
_RESULT = "Result: "  # how a model whose template has no role for tools is told a result
_OPENING_TAGS = re.compile(r"^(<[^<>]*>)+")
_THREADS = 8  # conversations that an agent may have going at once
_MOST_MESSAGES = 200  # before one turn


class _Thread(NamedTuple):
    """A conversation up to its latest reply."""

    context: list[Any]
    reply: Shown
    turn: int


def transcript(rows: Sequence[Row], first: int = 1) -> list[Shown]:
    """A turn for each of these consecutive rows. `first` is the number of the first."""
    agents = defaultdict[Any, _Agent](_Agent)
    return [agents[row.get("agent")].turn(row, number) for number, row in enumerate(rows, first)]


def as_text(value: Any) -> str:
    """Text stays as it is, so that a query or a program keeps its lines."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


class _Agent:
    """Reads one agent's rows, in order."""

    def __init__(self) -> None:
        self._threads = deque[_Thread](maxlen=_THREADS)
        self._known: set[str] = set()
        self._reply: Shown = {}
        self._tools: Any = None
        self._rules = ""
        self._viewed: list[ChatMessage] = []

    def turn(self, row: Row, number: int) -> Shown:
        rules, tools = self._rules, self._tools
        self._tools = decoded(row.get("tools")) or tools
        with suppress(ValueError, TypeError, KeyError, RecursionError):  # another tool's log may have a `view` too
            self._read_view(json.loads(row.get("view") or "{}"))
        briefing = [{"role": "system", "content": self._rules}] if self._rules else []
        context = _listed(row.get("messages")) or (briefing + self._viewed if self._viewed else [])
        reply, note = _reply(row, self._named_tools()), ""
        if not context:
            seen = [{"role": "rules", "text": self._rules}] if self._rules != rules else []
            seen += self._observed(row.get("observation"))
        else:
            seen, note = self._news(context)
            self._threads.append(_Thread(context, reply, number))
            if row.get("legal") and row.get("observation"):  # the prompt only dresses up a board or a hand of cards
                prompt: list[Shown] = [{"role": "prompt", "messages": seen}] if seen else []
                seen, note = [*prompt, {"role": "observation", "text": row["observation"]}], ""
        if self._tools != tools:
            place = int(bool(seen) and seen[0]["role"] == "system")
            seen.insert(place, {"role": "tools", "text": as_text(self._tools)})
        self._reply = reply
        ids = decoded(row.get("call_ids"))
        after = self._shown(_read(_listed(row.get("final_messages"))), reply, ids if isinstance(ids, list) else ())
        chat = bool(context or reply.get("calls")) and not row.get("legal")
        return _filled(chat=chat, note=note, seen=seen, reply=reply, after=after, error=row.get("error"))

    def _read_view(self, told: Mapping[str, Any]) -> None:
        """Unlike `after_news`, it can start in the middle of an episode."""
        told = dict(told)
        said = [
            {"role": role, "content": content, "tool_calls": [{"name": name, "arguments": x} for name, x in calls]}
            for role, content, *calls in told.get("messages", ())
        ]
        self._viewed = self._viewed[: told.get("after")] + said
        self._rules, self._tools = str(told.get("rules", self._rules)), told.get("tools", self._tools)

    def _named_tools(self) -> list[Tool]:
        tools = self._tools if isinstance(self._tools, list) else []
        return [Tool(x["name"]) for x in tools if isinstance(x, dict) and isinstance(x.get("name"), str)]

    def _observed(self, observation: str | None) -> list[Shown]:
        """Without messages, only the result of a single call can be told from the observation."""
        calls = self._reply.get("calls", ())
        if observation and len(calls) == 1:
            calls[0]["result"] = observation
            return []
        return [{"role": "observation", "text": observation}] if observation else []

    def _news(self, context: list[Any]) -> tuple[list[Shown], str]:
        """The messages that no earlier turn has shown, and a note if they do not simply follow the last reply."""
        if not self._threads:
            return self._opening(_read(context)), ""
        for thread in reversed(self._threads):
            size = len(thread.context)
            news = _read(context[size:]) if context[:size] == thread.context else []
            if news and _echoes(news[0], thread.reply):
                note = "" if thread is self._threads[-1] else f"This goes on from turn {thread.turn}."
                self._threads.remove(thread)
                self._known.add(_gist(news[0]))
                return self._shown(news[1:], thread.reply, _ids(news[0])), note
        return self._rewritten(context)

    def _opening(self, messages: list[ChatMessage]) -> list[Shown]:
        """Replies in a first prompt are examples, or come from before the log began."""
        start = sum(1 for _ in takewhile(lambda message: message["role"] == "system", messages))
        end = _after_last_reply(messages)
        end += sum(1 for _ in takewhile(lambda message: message["role"] == "tool", messages[end:]))
        if end <= start:
            return self._shown(messages)
        examples = {"role": "examples", "messages": self._shown(messages[start:end])}
        return [*self._shown(messages[:start]), examples, *self._shown(messages[end:])]

    def _rewritten(self, context: list[Any]) -> tuple[list[Shown], str]:
        thread = max(reversed(self._threads), key=lambda thread: _shared(thread.context, context))
        kept = _shared(thread.context, context)
        if kept == len(context) == len(thread.context):
            return [], f"Asked again, with the same messages as in turn {thread.turn}."
        news = _read(context[kept:])
        end = _after_last_reply(news)
        echoed = next((x.reply for x in reversed(self._threads) if end and _echoes(news[end - 1], x.reply)), None)
        repeats = [_gist(message) in self._known for message in news[:end]]
        if echoed:
            repeats[-1] = True
        seen: list[Shown] = []
        for repeated, run in groupby(zip(news, repeats, strict=False), lambda pair: pair[1]):
            messages = [message for message, _ in run]
            kept_too = {"role": "gap", "text": f"{counted(len(messages), 'message')} from earlier turns"}
            seen += [kept_too] if repeated else self._shown(messages)
        self._known.update(map(_gist, news[:end]))
        seen += self._shown(news[end:], echoed or (seen[-1] if end else None), _ids(news[end - 1]) if end else ())
        if not kept and not any(repeats):
            return seen, "A new conversation begins. The model sees only what follows."
        start = f"the first {counted(kept, 'message')} of turn {thread.turn}, and then " if kept else ""
        return seen, f"The history was rewritten. The model sees {start}what follows."

    def _shown(
        self,
        messages: Sequence[ChatMessage],
        caller: Shown | None = None,
        ids: Sequence[Any] = (),
    ) -> list[Shown]:
        """Results go to their calls. `caller` is the reply before these messages, and `ids` are of its calls."""
        self._known.update(map(_gist, messages))
        shown: list[Shown] = []
        calls = (caller or {}).get("calls", [])
        for message in _with_results_apart(messages, len(calls)):
            if message["role"] == "tool" and (call := _call_of(message, calls, ids)):
                call["result"] = _text(message)
                continue
            shown.append(_message(message))
            if message["role"] == "assistant":
                calls, ids = shown[-1].get("calls", []), _ids(message)
        if len(shown) <= _MOST_MESSAGES:
            return shown
        gap = {"role": "gap", "text": f"{counted(len(shown) - _MOST_MESSAGES, 'message')} left out"}
        return [*shown[: _MOST_MESSAGES // 2], gap, *shown[-_MOST_MESSAGES // 2 :]]


def _reply(row: Row, tools: Sequence[Tool]) -> Shown:
    """The action is what counted, so it stands in front. What else the reply held is its `whole`."""
    action, response = row.get("action", ""), row.get("response", "")
    if row.get("invalid") and response:
        return _filled(text=response, reasoning=row.get("reasoning"), instead=action != response and action)
    said = read_move(action, _TAGGED) if "<tool_call>" in action else logged_reply(_logged(row), tools)
    if not said.calls:
        said = Message("assistant", action or response)
    whole = response not in (action, said.content) and response
    return _filled(text=said.content, reasoning=row.get("reasoning"), whole=whole, calls=[*map(_call, said.calls)])


def _logged(row: Row) -> Row:
    """An imported reply that only calls tools has an empty `response`, which a turn leaves out."""
    return {"response": ""} | dict(row) if row.get("messages") else row


def _message(message: ChatMessage) -> Shown:
    said = _said(message)
    reasoning = as_text(message.get("reasoning_content") or "")
    return _filled(role=message["role"], text=said.content, reasoning=reasoning, calls=[*map(_call, said.calls)])


def _said(message: ChatMessage) -> Message:
    calls = tuple(ToolCall(name, read_arguments(arguments)) for name, arguments in calls_of(message))
    if message["role"] == "assistant" and not calls:
        return read_move(_text(message), _TAGGED)
    return Message(message["role"], _text(message), calls)


def _call(call: ToolCall) -> Shown:
    given = {"": call.arguments} if isinstance(call.arguments, str) else call.arguments
    return {"name": call.name, "arguments": [[name, as_text(value)] for name, value in given.items()]}


def _call_of(result: ChatMessage, calls: Sequence[Shown], ids: Sequence[Any]) -> Shown | None:
    """By its id, or else by its tool's name and its place. None if it could be another call's."""
    waiting = [call for call in calls if "result" not in call]
    key, name = result.get("tool_call_id"), result.get("name") or result.get("function")
    if key and any(ids) and len(ids) == len(calls):
        return next((call for call, own in zip(calls, ids, strict=True) if own == key and "result" not in call), None)
    fitting = [call for call in waiting if call["name"] == name] or waiting
    return fitting[0] if len(fitting) == 1 or (fitting and not key) else None


def _with_results_apart(messages: Sequence[ChatMessage], calls: int) -> Iterator[ChatMessage]:
    for place, message in enumerate(messages):
        told = calls and not place and message["role"] == "user" and text_of(message).startswith(_RESULT)
        results = f"\n{text_of(message)}".split(f"\n{_RESULT}")[1:] if told else []
        if told and len(results) == calls:
            yield from ({"role": "tool", "content": result} for result in results)
        else:
            yield message


def _echoes(message: ChatMessage, reply: Shown) -> bool:
    """Whether a later prompt's message is that reply. A history may leave out its reasoning, and respell its calls."""
    if message["role"] != "assistant":
        return False
    said, calls = _said(message), [call["name"] for call in reply.get("calls", ())]
    own = [reply.get("text", ""), *(reply[name] for name in ("whole", "instead") if name in reply)]
    if said.calls and [call.name for call in said.calls] == calls:
        return _alike(said.content, ["", *own]) or _alike(_text(message), own)
    if calls:  # they stand in its text, in the model's own format or as in Python
        return not said.calls and all(name in said.content for name in calls)
    return _alike(_text(message), own)


def _alike(text: str, others: Sequence[str]) -> bool:
    """Whether it is one of them, but for spacing, reasoning, and the tag with which a template opens a thought."""

    def forms(written: str) -> set[str]:
        whole, answer = ("".join(own.split()) for own in (written, split_reasoning(written)[1] or ""))
        return {_OPENING_TAGS.sub("", whole), answer}

    return any(forms(text) & forms(other) for other in others)


def _listed(cell: Any) -> list[Any]:
    messages = decoded(cell)
    return [*map(decoded, messages)] if isinstance(messages, list) else []


def _read(items: Sequence[Any]) -> list[ChatMessage]:
    """A step table's own messages may have any role or form, and are shown all the same."""
    try:
        return read_messages(items)
    except SparringError:
        if len(items) > 1:
            return [message for item in items for message in _read([item])]
        item = items[0] if isinstance(items[0], dict) else {"content": items[0]}
        return [{"role": str(item.get("role") or "message"), "content": as_text(item.get("content") or item)}]


def _text(message: ChatMessage) -> str:
    return "\n".join(filter(None, [text_of(message), *(f"[{kind}]" for kind in media_in(message))]))


def _gist(message: ChatMessage) -> str:
    return repr((message["role"], _text(message), calls_of(message)))


def _ids(message: ChatMessage) -> list[Any]:
    return [call.get("id") for call in message.get("tool_calls") or ()]


def _after_last_reply(messages: Sequence[ChatMessage]) -> int:
    return max((place for place, message in enumerate(messages, 1) if message["role"] == "assistant"), default=0)


def _shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    return sum(1 for _ in takewhile(lambda both: both[0] == both[1], zip(first, second, strict=False)))


def _filled(**parts: Any) -> Shown:
    return {name: part for name, part in parts.items() if part}
