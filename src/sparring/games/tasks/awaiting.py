"""One event loop for all async tools and rewards. It outlives each call, as their clients' connections do."""

import asyncio
import inspect
import os
import threading
from collections.abc import Callable
from concurrent.futures import wait
from functools import cache
from typing import Any

_STARTING = threading.Lock()


def is_async(function: Any) -> bool:
    """Whether it is an async function, or an object whose call is one."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def finish(work: Callable[[], Any], *, on_loop: bool = False) -> Any:
    """The result of `work()`, awaited if need be. With `on_loop`, even its start is on the loop's thread."""
    started = None if on_loop else work()
    if not on_loop and not inspect.isawaitable(started):
        return started

    async def attempt() -> tuple[Any, BaseException | None]:
        try:
            result = work() if on_loop else started
            return await result if inspect.isawaitable(result) else result, None
        except SystemExit as error:  # it would end the loop
            return None, error

    with _STARTING:
        future = asyncio.run_coroutine_threadsafe(attempt(), _loop(os.getpid()))
    try:
        while not future.done():
            wait([future], timeout=0.2)  # a thread can be told to stop only between waits
    finally:
        future.cancel()
    result, error = future.result()
    if error:
        raise error
    return result


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """A forked process inherits no threads, so it needs its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="sparring-async", daemon=True).start()
    return loop
