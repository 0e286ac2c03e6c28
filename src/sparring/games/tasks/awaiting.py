"""Async tools and rewards, which all run on one event loop."""

import asyncio
import inspect
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent import futures
from itertools import count
from math import inf
from types import FrameType
from typing import Any

from sparring.background import Background
from sparring.errors import Outage, Overdue, add_frames
from sparring.user_code import allow_breaking_off, break_off, frames_below, summary_of

_PATIENCE = 0.3  # seconds, after which a loop that runs nothing new is blocked


def is_async(function: Any) -> bool:
    """Whether it is an async function, or an object whose call is one."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def finish(work: Callable[[], Any], *, on_loop: bool = False) -> Any:
    """The result of `work()`, awaited if need be. With `on_loop`, even its start is on the loop's thread."""
    if on_loop:
        return _Call(work).result()
    try:
        started = work()
    except asyncio.CancelledError as error:  # from its own `asyncio.run`, and no Exception
        raise futures.CancelledError(*error.args).with_traceback(error.__traceback__) from None
    return _Call(lambda: started).result() if inspect.isawaitable(started) else started


class _Call:
    """One call on the loop. A call that blocks the loop holds up all others, which are not to blame for that."""

    _numbers = count()
    _loop = Background("tools")
    _last_blocked = -inf

    def __init__(self, work: Callable[[], Any]) -> None:
        self._work = work
        self._attempt: Any = self._run()
        self._awaited: Awaitable[Any] | None = None
        self._thread = 0

    def result(self) -> Any:
        loop, began = _Call._loop, time.monotonic()
        with loop.meanwhile(self._attempt) as wait:
            try:
                result, error = wait()
            except Overdue as overdue:
                add_frames(overdue, summary_of(self._running() or self._suspended()))
                if not _responds(loop):
                    _Call._last_blocked = time.monotonic()
                    if self._attempt.cr_running:
                        self._unblock(loop)
                        raise
                if _Call._last_blocked < began:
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

    def _unblock(self, loop: Background) -> None:
        """A loop that is stuck inside C is left behind."""
        break_off(self._running())
        if not _responds(loop):
            _Call._loop = Background(f"tools-{next(_Call._numbers)}")


def _responds(loop: Background) -> bool:
    return bool(futures.wait([loop.start(asyncio.sleep(0))], _PATIENCE).done)
