"""Time limits on a user's code. A call that is overdue gets the exception `Overdue`, wherever it is.

Calls run on the main thread where they can, as a signal handler or an SQLite connection may demand. There a signal from
the `Monitor` raises it. On other threads a trace function does, and a thread that does not respond is left behind.
"""

import contextvars
import signal
import sys
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from math import inf
from queue import Empty, SimpleQueue
from traceback import FrameSummary
from types import FrameType
from typing import Any, TypeVar

from sparring.core.errors import LIBRARIES, Overdue, SparringError, frames_of, is_our_file, place_of, users_frames
from sparring.core.user_code import (
    HUNG,
    allow_breaking_off,
    break_off,
    frames_below,
    stop_breaking_off,
    summary_of,
    user_code,
)
from sparring.play import monitor
from sparring.policies import Decision, Policy, Request
from sparring.policies.baselines import FunctionPolicy, is_users
from sparring.policies.dispatch import decide

# A thread whose calls can be broken off, for the time limits that no signal can keep.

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


T = TypeVar("T")
_STARTING = threading.Lock()
_monitor: monitor.Monitor | None = None


def can_signal() -> bool:
    """Whether a call can be timed without leaving the caller's thread."""
    return monitor.AVAILABLE and threading.current_thread() is threading.main_thread()


def is_self_contained(game: object) -> bool:
    """Whether it is one of our games, and so needs no time limit. Tasks and adapters run others' code."""
    module = type(game).__module__
    return module.startswith("sparring.games.") and not {"tasks", "adapters"} & set(module.split("."))


class Timeout:
    """Runs calls, each for at most so many `seconds`. With 0 there is no limit. Use it with `contextlib.closing`.

    There are `threads` lanes. The calls of one run in order and on one thread, and lanes run side by side.

    Attributes:
        progressed: Whether any call of the latest `run` has ended in time.
    """

    def __init__(self, seconds: float, threads: int = 1) -> None:
        self._seconds, self.progressed = seconds or inf, False
        self._on_this_thread = threads == 1 and (not seconds or can_signal())
        self._lanes: dict[int, CallThread] = {}
        self._reports: SimpleQueue[CallThread] = SimpleQueue()
        self._stack: list[FrameSummary] | None = None  # where the call on this thread was, when its time ran out
        self._caller: FrameType | None = None
        self._other_handler: Any = None
        # Without a monitor, the deadline is written where nobody reads it.
        clock = _running_monitor() if seconds and monitor.AVAILABLE else None
        self._deadlines: memoryview[float] | list[float]
        self._deadlines, free = (clock.deadlines, clock.free) if clock else ([inf], [0])
        self._slot = free.pop()
        self._release = weakref.finalize(self, free.append, self._slot)

    def close(self) -> None:
        for env in self._lanes.values():
            env.stop()
        self._release()

    def run(self, calls: Iterable[tuple[int, Work]]) -> Generator[tuple[int, str], None, None]:
        """Run each call in its lane. For each that is given up, yield its index and a sentence that says where."""
        self.progressed = False
        with user_code("Your code"):
            yield from self._here(calls) if self._on_this_thread else self._in_lanes(calls)

    def insist(self, calls: Iterable[Callable[[], T]], who: str) -> list[T]:
        """The results of calls that nothing can go on without."""
        results: list[T] = []

        def keep(call: Callable[[], T]) -> None:
            results.append(call())

        with closing(self.run((0, partial(keep, call)) for call in calls)) as given_up:
            for _, cause in given_up:
                raise SparringError(f"{who} is stuck: {cause}")
        return results

    def _here(self, calls: Iterable[tuple[int, Work]]) -> Generator[tuple[int, str], None, None]:
        if timed := self._seconds < inf:
            self._other_handler = signal.signal(signal.SIGURG, self._on_signal)
        try:
            for index, (_, work) in enumerate(calls):
                if cause := self._attempt(work):
                    yield index, cause
                else:
                    self.progressed = True
        finally:
            if timed:
                signal.signal(signal.SIGURG, self._other_handler or signal.SIG_DFL)

    def _attempt(self, work: Work) -> str | None:
        self._stack, self._caller, overdue = None, sys._getframe(), None
        try:
            try:
                self._deadlines[self._slot] = time.monotonic() + self._seconds
                work()
            finally:
                self._deadlines[self._slot], self._caller = inf, None
        except Overdue as error:
            self._deadlines[self._slot], overdue = inf, error  # it may have come just before the line above
            if self._stack is None:  # the limit of a call that this one is part of
                raise
        if self._stack is None:
            return None
        stop_breaking_off()
        return self._give_up(self._stack, overdue)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if time.monotonic() >= self._deadlines[self._slot]:
            frames = frames_below(self._caller, frame)
            if self._stack is None:
                self._stack = summary_of(frames)
            else:  # a bare `except` has swallowed the first, so raise again inside that clause
                allow_breaking_off()
                break_off(frames)
            raise Overdue
        if callable(self._other_handler):
            self._other_handler(number, frame)

    def _in_lanes(self, calls: Iterable[tuple[int, Work]]) -> Generator[tuple[int, str], None, None]:
        queues: dict[int, deque[tuple[int, Work]]] = defaultdict(deque)
        for index, (number, work) in enumerate(calls):
            queues[number].append((index, work))
        busy = {self._start(number, queue): number for number, queue in queues.items()}
        left_behind = False
        try:
            while busy:
                env, stopped = self._next_to_stop(busy)
                number = busy.pop(env)
                self.progressed |= env.progressed
                if not stopped:
                    self._lanes.pop(number).stop()
                    left_behind = True
                if env.stack is not None:
                    given_up = env.index, self._give_up(env.stack, env.error)
                    busy[self._start(number, queues[number])] = number
                    yield given_up
                elif env.error:
                    raise env.error
        finally:
            for number in busy.values():  # after an error
                self._lanes.pop(number).stop()
        if left_behind:  # only now, when no other lane has a query running
            monitor.interrupt_queries()

    def _start(self, number: int, calls: deque[tuple[int, Work]]) -> CallThread:
        if number not in self._lanes:
            self._lanes[number] = CallThread(self._reports, self._seconds)
        self._lanes[number].take(calls)
        return self._lanes[number]

    def _next_to_stop(self, busy: Iterable[CallThread]) -> tuple[CallThread, bool]:
        """Wait for a lane that has stopped, or that should have and does not."""
        try:
            while True:
                slowest = min(busy, key=lambda env: env.deadline)
                wait = max(0.0, min(slowest.deadline - time.monotonic(), threading.TIMEOUT_MAX / 2))
                self._deadlines[self._slot] = time.monotonic() + wait + GRACE  # a lane may keep this thread frozen
                with suppress(Empty):
                    if (env := self._reports.get(timeout=wait)) in busy:  # or else it was left behind
                        return env, True
                if slowest.deadline <= time.monotonic():
                    if slowest.stack is not None:
                        return slowest, False
                    slowest.break_off_if_overdue()
        finally:
            self._deadlines[self._slot] = inf

    def _give_up(self, stack: Sequence[FrameSummary], error: BaseException | None) -> str:
        """Say where a call hung. That may be on the event loop, or in a query that was interrupted and has raised."""
        HUNG.set()
        seen = [stack, *(frames_of(other) for other in (error, error and error.__context__) if other)]
        libraries = [frame for frame in stack if not is_our_file(frame.filename)]
        frames = next(filter(None, map(users_frames, seen)), libraries)
        limit = f"did not answer within {self._seconds:g} s (the setting `timeout`)"
        if not frames:
            return f"The game {limit}."
        inner = f", in {frames[-1].name}" if frames[-1].name != frames[0].name else ""
        return f"{frames[0].name} {limit}. It was at {place_of(frames[-1])}{inner}."


def _running_monitor() -> monitor.Monitor:
    global _monitor
    with _STARTING:
        if not (_monitor and _monitor.running):
            _monitor = monitor.Monitor(LIBRARIES)
        return _monitor


# The time limit on a user's own policy.


@dataclass(frozen=True)
class TimedPolicy:
    """Gives a policy so many `seconds` for each request. A hang stops the command, as a crash in a policy does."""

    policy: Policy
    seconds: float

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        if isinstance(self.policy, FunctionPolicy):
            seconds, calls = self.seconds, [partial(self.policy.act, [request]) for request in requests]
        else:
            seconds, calls = self.seconds * len(requests), [partial(decide, [self.policy] * len(requests), requests)]
        with closing(Timeout(seconds)) as timeout:
            return [decision for batch in timeout.insist(calls, "A policy") for decision in batch]


def timed(policy: Policy, seconds: float) -> Policy:
    """A person may think for any time, and no policy is moved to another thread for the sake of a limit."""
    limited = seconds and is_users(policy) and can_signal() and not hasattr(policy, "ended")
    return TimedPolicy(policy, seconds) if limited else policy
