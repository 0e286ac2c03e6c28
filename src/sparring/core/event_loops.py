"""Event loops on threads of their own. So the caller's thread may run another, as a notebook's does."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
_STARTING = threading.RLock()  # a finalizer may start work while it is held


@dataclass(frozen=True)
class Background:
    """A loop that outlives each call, as a client's connections do."""

    name: str

    def start(self, work: Coroutine[Any, Any, T]) -> futures.Future[T]:
        with _STARTING:
            loop = _loop(self.name, os.getpid())
        return asyncio.run_coroutine_threadsafe(work, loop)

    def finish(self, work: Coroutine[Any, Any, T]) -> T:
        """Wait for the result. Ctrl-C cancels the work, and returns at once."""
        with self.meanwhile(work) as result:
            return result()

    @contextmanager
    def meanwhile(self, work: Coroutine[Any, Any, T]) -> Iterator[Callable[[], T]]:
        """Yields what waits for the result. After an error elsewhere the work still ends, as it may be paid for."""
        future = self.start(work)

        def result() -> T:
            while not futures.wait([future], timeout=0.2).done:  # a thread can be told to stop only between waits
                pass
            return future.result()

        try:
            yield result
        except Exception:
            with suppress(Exception):
                result()
            raise
        finally:
            future.cancel()


class _DaemonThreads(futures.ThreadPoolExecutor):
    """A thread for each call of `asyncio.to_thread`, so that one that hangs holds up neither others nor the exit."""

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> futures.Future[T]:
        future: futures.Future[T] = futures.Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*arguments, **keywords))
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=run, name="sparring-call", daemon=True).start()
        return future


@cache
def _loop(name: str, process: int) -> asyncio.AbstractEventLoop:
    """One for each process, since a fork inherits no thread."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_DaemonThreads())
    threading.Thread(target=loop.run_forever, name=f"sparring-{name}", daemon=True).start()
    return loop
