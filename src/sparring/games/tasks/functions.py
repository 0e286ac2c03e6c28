"""Calling a user's tools and rewards: arguments by parameter name, and async functions on one shared event loop."""

import asyncio
import inspect
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from concurrent import futures
from contextlib import suppress
from itertools import count
from math import inf
from types import FrameType
from typing import Any, get_type_hints

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from sparring.core.errors import Outage, Overdue, SparringError, add_frames, definition_of, place_of, unknown
from sparring.core.event_loops import BackgroundLoop, result_of
from sparring.core.user_code import allow_breaking_off, break_off, frames_below, summary_of
from sparring.games.tasks.references import called
from sparring.games.tasks.rows import Row, spelling
from sparring.tables import cells

EMPTY = inspect.Parameter.empty
_PATIENCE = 0.3  # seconds, after which a loop that runs nothing new is blocked


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Its parameters, each with its type hint evaluated, or dropped if it names something that is not there."""
    try:
        listed = inspect.signature(function).parameters.values()
    except (TypeError, ValueError) as error:
        raise SparringError(f"Cannot see the parameters of {called(function)}. Wrap it in a function.") from error
    inner = inspect.unwrap(getattr(function, "func", function))
    names = getattr(inner, "__globals__", None) or getattr(inspect.getmodule(inner), "__dict__", {})
    return {p.name: p.replace(annotation=_evaluated(p.annotation, names)) for p in listed}


def call_with(function: Callable[..., Any], parameters: Mapping[str, inspect.Parameter], values: Row) -> Any:
    """Call it with values that are all given by name. That of `*args` is a list."""
    starred = [name for name, p in parameters.items() if p.kind == p.VAR_POSITIONAL]
    last = inspect.Parameter.POSITIONAL_OR_KEYWORD if starred else inspect.Parameter.POSITIONAL_ONLY
    positional = [name for name, p in parameters.items() if p.kind <= last]
    arguments = [values.get(name, parameters[name].default) for name in positional]
    arguments += [value for name in starred for value in values.get(name, ())]
    return function(*arguments, **{name: value for name, value in values.items() if name not in positional + starred})


class RowFunction:
    """A user's function whose parameters are fields of the row, or among `ours`. A type hint converts a field.

    With `plural`, each argument is a list with an entry for each episode, and type hints are not used.
    """

    def __init__(self, function: Callable[..., Any], ours: Collection[str], *, plural: bool = False) -> None:
        self.function, self.name, self._ours = function, called(function), ours
        listed = parameters_of(function).values()
        self.parameters = {p.name: p for p in listed if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self._takes_all = any(p.kind == p.VAR_KEYWORD for p in listed)
        self.fields = [name for name in self.parameters if name not in ours]
        hints = {} if plural else {name: self.parameters[name].annotation for name in self.fields}
        self._types = {name: adapter for name, hint in hints.items() if (adapter := _adapter(hint))}

    @property
    def place(self) -> str:
        """Its file and line in brackets, if it has them."""
        definition = definition_of(getattr(self.function, "func", self.function))
        return f" ({place_of(definition)})" if definition else ""

    def check(self, row: Row, prompt: str) -> None:
        """Raise unless this row can supply it."""
        for name in self._ours:
            if self.asks_for(name) and name in row and name != prompt:
                raise SparringError(
                    f"{self.name} asks for {name!r}, which is both a field of the row and a name that the task "
                    "supplies. Rename the field."
                )
        self._from(row)

    def arguments(self, row: Row, ours: Mapping[str, Any]) -> dict[str, Any]:
        rest = {str(key): value for key, value in row.items()} if self._takes_all else {}
        return rest | self._from(row) | {name: ours[name] for name in self._ours if self.asks_for(name)}

    def __call__(self, arguments: Row) -> Any:
        return call_with(self.function, self.parameters, arguments)

    def asks_for(self, name: str) -> bool:
        return self._takes_all or name in self.parameters

    def _from(self, row: Row) -> dict[str, Any]:
        values = {}
        for name in self.fields:
            key, default = spelling(row, name), self.parameters[name].default
            if default is not EMPTY and (key is None or row[key] is None):
                values[name] = default
            elif key is None:
                hint = " Only a task with a class of tools has a state." if name == "state" else ""
                missing = unknown("name", name, [*self._ours, *map(str, row)])
                raise SparringError(f"{self.name} asks for something that is not there. {missing}{hint}")
            else:
                values[name] = self._converted(name, row[key]) if name in self._types else row[key]
        return values

    def _converted(self, name: str, value: Any) -> Any:
        try:
            return self._types[name].validate_python(value)
        except ValidationError as error:
            if isinstance(value, str):  # all that a CSV file has
                with suppress(ValueError):
                    return self._types[name].validate_python(cells.structure(value) if value else None)
            problem = error.errors()[0]["msg"]
            raise SparringError(
                f"The field {name!r} is {value!r:.60}, which does not fit its type hint in {self.name}. {problem}."
            ) from error


def _evaluated(hint: Any, names: dict[str, Any]) -> Any:
    try:
        holder = type("Holder", (), {"__annotations__": {"hint": hint}})
        return Any if hint is EMPTY else get_type_hints(holder, {}, names, include_extras=True)["hint"]
    except (NameError, AttributeError, SyntaxError, TypeError):
        return Any


def _adapter(hint: Any) -> TypeAdapter[Any] | None:
    config = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    try:
        return None if hint is Any else TypeAdapter(hint, config=config)
    except PydanticUserError:  # a model or dataclass has a config of its own
        with suppress(PydanticUserError):
            return TypeAdapter(hint)
    return None


def is_async(function: Any) -> bool:
    """Whether it is an async function, or an object whose call is one."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def run_sync(work: Callable[[], Any], *, on_loop: bool = False) -> Any:
    """The result of `work()`, awaited if need be. With `on_loop`, even its start is on the loop's thread."""
    if on_loop:
        return _LoopCall(work).result()
    try:
        started = work()
    except asyncio.CancelledError as error:  # from its own `asyncio.run`, and no Exception
        raise futures.CancelledError(*error.args).with_traceback(error.__traceback__) from None
    return _LoopCall(lambda: started).result() if inspect.isawaitable(started) else started


class _LoopCall:
    """One call on the loop. A call that blocks the loop holds up all others, which are not to blame for that."""

    _numbers = count()
    _loop = BackgroundLoop("tools")
    _last_blocked = -inf

    def __init__(self, work: Callable[[], Any]) -> None:
        self._work = work
        self._attempt: Any = self._run()
        self._awaited: Awaitable[Any] | None = None
        self._thread = 0

    def result(self) -> Any:
        loop, began = _LoopCall._loop, time.monotonic()
        with loop.tasks() as start:
            future = start(self._attempt)
            try:
                result, error = result_of(future)
            except Overdue as overdue:
                add_frames(overdue, summary_of(self._running() or self._suspended()))
                if not _responds(loop):
                    _LoopCall._last_blocked = time.monotonic()
                    if self._attempt.cr_running:
                        self._unblock(loop)
                        raise
                if _LoopCall._last_blocked < began:
                    raise
                result, error = None, Outage("An async function of another episode blocked the event loop.")
        if error:
            raise error
        return result

    async def _run(self) -> tuple[Any, BaseException | None]:
        allow_breaking_off()
        self._thread = threading.get_ident()
        try:
            result = self._work()
            if inspect.isawaitable(result):
                self._awaited = result
                result = await result
        except (SystemExit, Overdue) as error:  # they would end the loop
            return None, error
        return result, None

    def _running(self) -> list[FrameType]:
        """Its frames, if it is what the loop's thread is running."""
        return frames_below(self._attempt.cr_frame, sys._current_frames().get(self._thread))

    def _suspended(self) -> list[FrameType]:
        frames, awaited = [], self._awaited
        while frame := getattr(awaited, "cr_frame", None):
            frames.append(frame)
            awaited = getattr(awaited, "cr_await", None)
        return frames

    def _unblock(self, loop: BackgroundLoop) -> None:
        """A loop that is stuck inside C is left behind."""
        break_off(self._running())
        if not _responds(loop):
            _LoopCall._loop = BackgroundLoop(f"tools-{next(_LoopCall._numbers)}")


def _responds(loop: BackgroundLoop) -> bool:
    return bool(futures.wait([loop.start(asyncio.sleep(0))], _PATIENCE).done)
