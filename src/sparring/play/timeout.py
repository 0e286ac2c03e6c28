"""Time limits on a user's code. A call that is overdue gets the exception `Overdue`, wherever it is.

Calls run on the main thread where they can, as a signal handler or an SQLite connection may demand. There a signal from
the `Monitor` raises it. On other threads a trace function does, and a thread that does not respond is left behind.
"""

import inspect
import signal
import sys
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from functools import partial
from math import inf
from queue import SimpleQueue
from traceback import FrameSummary
from types import FrameType
from typing import Any, TypeVar

from sparring.core.errors import LIBRARIES, Overdue, SparringError, frames_of, is_our_file, place_of, users_frames
from sparring.core.event_loops import next_item
from sparring.core.user_code import (
    HUNG,
    IN_BACKGROUND,
    allow_breaking_off,
    break_off,
    frames_below,
    stop_breaking_off,
    summary_of,
    user_code,
)
from sparring.play import monitor
from sparring.policies import Decision, Policy, Request
from sparring.policies.base import PolicyInfo
from sparring.policies.baselines import FunctionPolicy, is_users
from sparring.policies.dispatch import decide

T = TypeVar("T")
Work = Callable[[], object]
_GRACE = 1.0  # seconds for a thread to respond, before it is left behind
_POLL = 0.05  # seconds between looks at the threads' deadlines
_STARTING = threading.Lock()
_monitor: monitor.Monitor | None = None


def can_signal() -> bool:
    """Whether a call can be timed without leaving the caller's thread."""
    return monitor.AVAILABLE and threading.current_thread() is threading.main_thread()


def is_self_contained(game: Any) -> bool:
    """Whether it is one of our games, and so needs no time limit. Tasks and adapters run others' code."""
    module = type(inspect.unwrap(game)).__module__
    return module.startswith("sparring.games.") and not {"tasks", "adapters"} & set(module.split("."))


class Timeout:
    """Runs calls, each for at most so many `seconds`. With 0 there is no limit. Use it with `contextlib.closing`.

    Each call names a thread by number. The calls of one thread run in order, and `concurrency` threads run at a time.

    Attributes:
        threads: The pool that runs the calls, unless they run on the caller's thread.
        progressed: Whether any call of the latest `run` has ended in time.
    """

    def __init__(self, seconds: float, concurrency: int = 1) -> None:
        self._seconds, self.progressed = seconds or inf, False
        self._stack: list[FrameSummary] | None = None  # where the call on this thread was, when its time ran out
        self._caller: FrameType | None = None
        self._other_handler: Any = None
        # Without a monitor, the deadline is written where nobody reads it.
        clock = _running_monitor() if seconds and monitor.AVAILABLE else None
        self._deadlines: memoryview[float] | list[float]
        self._deadlines, free = (clock.deadlines, clock.free) if clock else ([inf], [0])
        self._slot = free.pop()
        self._release = weakref.finalize(self, free.append, self._slot)
        self.threads: ThreadPool | None = None
        if concurrency > 1 or (seconds and not can_signal()):
            self.threads = ThreadPool(self._seconds, concurrency, partial(self._deadlines.__setitem__, self._slot))

    def close(self) -> None:
        if self.threads:
            self.threads.close()
        self._release()

    def run(self, calls: Iterable[tuple[int, Work]]) -> Generator[tuple[int, str], None, None]:
        """Run each call and wait for them all. For each that is given up, yield its index and where it was stuck."""
        self.progressed = False
        with user_code("Your code"):
            yield from self._on_threads(self.threads, calls) if self.threads else self._here(calls)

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
        with self.listening():
            for index, (_, work) in enumerate(calls):
                if cause := self.attempt(work):
                    yield index, cause
                else:
                    self.progressed = True

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Inside, the signal that a call's time is up is heard."""
        if timed := self._seconds < inf:
            self._other_handler = signal.signal(signal.SIGURG, self._on_signal)
        try:
            yield
        finally:
            if timed:
                signal.signal(signal.SIGURG, self._other_handler or signal.SIG_DFL)

    def attempt(self, work: Work) -> str | None:
        """Run one call on this thread, while `listening`. If it is given up, say where it was stuck."""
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
        return give_up(self._seconds, self._stack, overdue)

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

    def _on_threads(
        self, pool: "ThreadPool", calls: Iterable[tuple[int, Work]]
    ) -> Generator[tuple[int, str], None, None]:
        ended: SimpleQueue[TimedCall] = SimpleQueue()
        try:
            indices = {pool.submit(thread, work, ended.put): index for index, (thread, work) in enumerate(calls)}
            for _ in indices:
                call = next_item(ended)
                if cause := pool.verdict(call):
                    yield indices[call], cause
                else:
                    self.progressed = True
        finally:
            pool.cancel()


def give_up(seconds: float, stack: Sequence[FrameSummary], error: BaseException | None) -> str:
    """Say where a call hung. That may be on the event loop, or in a query that was interrupted and has raised."""
    HUNG.set()
    seen = [stack, *(frames_of(other) for other in (error, error and error.__context__) if other)]
    libraries = [frame for frame in stack if not is_our_file(frame.filename)]
    frames = next(filter(None, map(users_frames, seen)), libraries)
    limit = f"did not answer within {seconds:g} s (the setting `timeout`)"
    if not frames:
        return f"The game {limit}."
    inner = f", in {frames[-1].name}" if frames[-1].name != frames[0].name else ""
    return f"{frames[0].name} {limit}. It was at {place_of(frames[-1])}{inner}."


@dataclass(eq=False, slots=True)
class TimedCall:
    """A call on another thread. `stack` is where it was when it was broken off."""

    work: Work
    done: Callable[["TimedCall"], None]
    context: Context = field(default_factory=copy_context)
    deadline: float = inf
    stack: list[FrameSummary] | None = None
    error: BaseException | None = None
    _thread: int = 0
    _caller: FrameType | None = None

    def run(self) -> None:
        if self.deadline < inf:
            allow_breaking_off()
        self._thread, self._caller = threading.get_ident(), sys._getframe()
        try:
            if self.stack is None:  # or it was broken off before it began
                self.context.run(self.work)
        except BaseException as error:
            self.error = error
        self._caller = None
        stop_breaking_off()  # which would slow the pool's own code

    def break_off(self) -> None:
        frames = frames_below(self._caller, sys._current_frames().get(self._thread))
        self.stack = summary_of(frames)
        break_off(frames)


class ThreadPool:
    """Numbered threads whose calls can be broken off, for the time limits that no signal can keep.

    A call names its thread, since an episode may hold what only the thread that opened it can use. A watchdog thread
    keeps the deadlines, whatever the caller is doing. None of them holds up an exit.
    """

    def __init__(self, seconds: float, concurrency: int, tell_monitor: Callable[[float], None]) -> None:
        self._seconds, self._concurrency, self._tell_monitor = seconds, concurrency, tell_monitor
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._inboxes: dict[int, SimpleQueue[TimedCall | None]] = {}
        self._queued: dict[int, deque[TimedCall]] = defaultdict(deque)
        self._ready: deque[int] = deque()  # the idle threads that have a call queued
        self._running: dict[int, TimedCall] = {}
        self._left_behind = self._halted = False
        if seconds < inf:
            threading.Thread(target=self._watch, name="sparring-watchdog", daemon=True).start()

    def submit(self, thread: int, work: Work, done: Callable[[TimedCall], None]) -> TimedCall:
        """Start a call without waiting. Another thread hands it to `done`, which must only queue it for `verdict`."""
        call = TimedCall(work, done)
        with self._lock:
            self._queued[thread].append(call)
            if len(self._queued[thread]) == 1 and thread not in self._running:
                self._ready.append(thread)
                self._start_calls()
        return call

    def verdict(self, call: TimedCall) -> str | None:
        """Where an ended call was stuck, or None if it returned in time. If it raised, this raises."""
        if self._left_behind and not self._running:  # that thread may be in a query, and all queries are interrupted
            self._left_behind = False
            monitor.interrupt_queries()
        if call.stack is not None:
            return give_up(self._seconds, call.stack, call.error)
        if call.error:
            raise call.error
        return None

    def cancel(self) -> None:
        """Drop the queued calls, and break off those that are running. None of them is handed to its `done`."""
        with self._lock:
            for thread, call in self._running.items():
                call.break_off()
                self._retire(thread)
            self._running.clear()
            self._queued.clear()
            self._ready.clear()
            self._halted = False
            self._publish_deadline()

    def close(self) -> None:
        self._closed.set()
        self.cancel()
        for thread in list(self._inboxes):
            self._retire(thread)

    def _serve(self, thread: int, inbox: "SimpleQueue[TimedCall | None]") -> None:
        while call := inbox.get():
            call.run()
            with self._lock:
                if self._running.get(thread) is call:  # or else it was cancelled, or left behind
                    self._finish(thread)

    def _watch(self) -> None:
        while not self._closed.wait(_POLL):
            with self._lock:
                now = time.monotonic()
                for thread, call in list(self._running.items()):
                    if call.deadline > now:
                        continue
                    if call.stack is None:
                        call.deadline = now + _GRACE
                        call.break_off()
                        self._publish_deadline()
                    else:
                        self._left_behind = True
                        self._retire(thread)
                        self._finish(thread)

    # The rest is called with the lock held.

    def _finish(self, thread: int) -> None:
        call = self._running.pop(thread)
        if call.error and call.stack is None:  # the caller will raise it, so nothing more may start
            self.cancel()
            self._halted = True
        elif self._queued[thread]:
            self._ready.append(thread)
        self._start_calls()
        call.done(call)

    def _start_calls(self) -> None:
        while self._ready and len(self._running) < self._concurrency and not self._halted:
            thread = self._ready.popleft()
            if thread not in self._inboxes:
                inbox = self._inboxes[thread] = SimpleQueue()
                threading.Thread(target=self._serve, args=(thread, inbox), name="sparring-game", daemon=True).start()
            call = self._running[thread] = self._queued[thread].popleft()
            call.deadline = time.monotonic() + self._seconds
            self._inboxes[thread].put(call)
        self._publish_deadline()

    def _publish_deadline(self) -> None:
        """A call in C code may freeze the watchdog too. Then only the monitor's process can act."""
        self._tell_monitor(min([call.deadline for call in self._running.values()], default=inf) + _GRACE)

    def _retire(self, thread: int) -> None:
        """It ends after the call in hand, and a new thread takes its number."""
        self._inboxes.pop(thread).put(None)


def _running_monitor() -> monitor.Monitor:
    global _monitor
    with _STARTING:
        if not (_monitor and _monitor.running):
            _monitor = monitor.Monitor(LIBRARIES)
        return _monitor


@dataclass(frozen=True)
class TimedPolicy:
    """A user's policy with a time limit of so many `seconds` for each request. A hang stops the command."""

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
    """The policy with a time limit, where it needs one and can have one.

    A person may think for any time, a remote policy has its own, and none leaves its caller's thread for a limit.
    On the rollout thread it has left that already.
    """
    info = PolicyInfo(policy)
    possible = can_signal() or IN_BACKGROUND.get()
    limited = seconds and is_users(policy) and possible and not (info.ended or info.remote)
    return TimedPolicy(policy, seconds) if limited else policy
