"""A thread whose calls can be broken off, for the time limits that no signal can keep."""

import contextvars
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from math import inf
from queue import SimpleQueue
from traceback import FrameSummary
from types import FrameType

from sparring.user_code import allow_breaking_off, break_off, frames_below, summary_of

Work = Callable[[], object]
GRACE = 1.0  # seconds for a thread to respond, before it is left behind


class CallThread:
    """A thread that runs a queue of calls, up to the first that fails or is overdue. It never holds up an exit.

    Attributes:
        index, deadline: Of the call in hand.
        stack: Where that call was when it was broken off.
    """

    def __init__(self, reports: "SimpleQueue[CallThread]", seconds: float) -> None:
        self._reports, self._seconds = reports, seconds
        self._inbox: SimpleQueue[tuple[contextvars.Context, deque[tuple[int, Work]]] | None] = SimpleQueue()
        self._lock, self._working = threading.Lock(), False
        self._caller: FrameType | None = None
        self._thread = threading.Thread(target=self._serve, name="sparring-game", daemon=True)
        self._thread.start()

    def take(self, calls: deque[tuple[int, Work]]) -> None:
        self.index, self.deadline, self.progressed = -1, time.monotonic() + self._seconds, False
        self.stack: list[FrameSummary] | None = None
        self.error: BaseException | None = None
        self._inbox.put((contextvars.copy_context(), calls))

    def break_off_if_overdue(self) -> None:
        with self._lock:
            if self.deadline <= time.monotonic():
                self.deadline = time.monotonic() + GRACE
                if self._working:
                    self._break_off()

    def stop(self) -> None:
        with self._lock:
            if self.stack is None:
                self._break_off()
        self._inbox.put(None)

    def _break_off(self) -> None:
        frames = frames_below(self._caller, sys._current_frames().get(self._thread.ident or 0))
        self.stack = summary_of(frames)
        break_off(frames)

    def _serve(self) -> None:
        while order := self._inbox.get():
            context, calls = order
            try:
                while work := self._next(calls):
                    context.run(self._call, work)
            except BaseException as error:
                with self._lock:
                    self._working, self.error = False, error
            self._reports.put(self)

    def _call(self, work: Work) -> None:
        if self._seconds < inf:
            allow_breaking_off()
        self._caller = sys._getframe()
        work()

    def _next(self, calls: deque[tuple[int, Work]]) -> Work | None:
        with self._lock:
            self.progressed |= self._working and self.stack is None
            self._working = bool(calls) and self.stack is None
            if not self._working:
                return None
            self.index, work = calls.popleft()
            self.deadline = time.monotonic() + self._seconds
            return work
