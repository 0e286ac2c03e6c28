"""One event loop on a thread of its own. So the caller's thread may run another, as a notebook's does."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent import futures
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
_STARTING = threading.RLock()  # a finalizer may start work while it is held


def start(work: Coroutine[Any, Any, T]) -> futures.Future[T]:
    with _STARTING:
        loop = _loop(os.getpid())
    return asyncio.run_coroutine_threadsafe(work, loop)


def finish(work: Coroutine[Any, Any, T]) -> T:
    """Wait for the result. Ctrl-C cancels the work, and returns at once."""
    future = start(work)
    try:
        while not futures.wait([future], timeout=0.2).done:  # on Windows, no signal ends a wait without a limit
            pass
        return future.result()
    finally:
        future.cancel()


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """One for each process, since a fork inherits no thread."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="sparring-api", daemon=True).start()
    return loop
