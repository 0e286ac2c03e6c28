"""Event loops on background threads, so that the caller's thread may run its own, as a notebook's does."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from sparring.core.interruption import check_interrupted

T = TypeVar("T")
_STARTING = threading.RLock()  # a finalizer may start work while it is held
_POLL = 0.2  # seconds. A thread can be told to stop only between waits.


@dataclass(frozen=True)
class BackgroundLoop:
    """A named event loop that outlives each call, as a client's connections do."""

    name: str

    def start(self, work: Coroutine[Any, Any, T]) -> futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._get())

    def call_soon(self, callback: Callable[[], None]) -> None:
        self._get().call_soon_threadsafe(callback)

    @contextmanager
    def tasks(self) -> Iterator[Callable[[Coroutine[Any, Any, Any]], futures.Future[Any]]]:
        """Yields a `start` whose tasks do not outlive the block.

        After an error they are waited for, as they may be paid for. Ctrl-C cancels them, and returns at once.
        """
        pending: set[futures.Future[Any]] = set()

        def start(work: Coroutine[Any, Any, T]) -> futures.Future[T]:
            future = self.start(work)
            pending.add(future)
            future.add_done_callback(pending.discard)
            return future

        try:
            yield start
        except Exception:
            for future in pending.copy():
                with suppress(Exception):
                    result_of(future)
            raise
        finally:
            for future in pending.copy():
                future.cancel()

    def _get(self) -> asyncio.AbstractEventLoop:
        with _STARTING:
            return _loop(self.name, os.getpid())


def result_of(future: futures.Future[T]) -> T:
    """`future.result()`, in a way that a time limit can break off on any thread."""
    while not future.done():
        check_interrupted()
        futures.wait([future], _POLL)
    return future.result()


def next_item(queue: "SimpleQueue[T]") -> T:
    """`queue.get()`, in a way that a time limit can break off on any thread."""
    while True:
        check_interrupted()
        try:
            return queue.get(timeout=_POLL)
        except Empty:
            continue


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
