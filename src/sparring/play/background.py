"""A thread that plays batches of episodes in order, while the caller does other work."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any, TypeVar

from sparring.core.interruption import interrupt
from sparring.core.user_code import IN_BACKGROUND

T = TypeVar("T")
_GRACE = 30.0  # seconds for an interrupted batch to close its games, before the thread is left behind


class RolloutThread(threading.Thread):
    """Runs calls one at a time, in the context of the code that made it. After one has raised, no other starts."""

    def __init__(self) -> None:
        super().__init__(name="sparring-rollouts", daemon=True)
        self._caller = copy_context()
        self._caller.run(IN_BACKGROUND.set, True)
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._playing = threading.Lock()
        self._turnstile = threading.Lock()  # or this thread could take `_playing` again before a waiting caller does
        self._halted = False
        self.start()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((call, future))
        return future

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Wait for the call in progress, and start no other inside."""
        with self._turnstile, self._playing:
            yield

    def close(self) -> None:
        """Drop the calls that wait, and end the one in progress as Ctrl-C would, so that it closes what it opened."""
        self._halted = True
        interrupt(self)
        self._calls.put(None)
        self.join(_GRACE)

    def run(self) -> None:
        while item := self._calls.get():
            with self._turnstile:
                pass
            with self._playing:
                if not self._halted:
                    self._settle(*item)

    def _settle(self, call: Callable[[], T], future: Future[T]) -> None:
        try:
            result = self._caller.run(call)
        except BaseException as error:
            self._halted = True
            future.set_exception(error)
        else:
            future.set_result(result)
