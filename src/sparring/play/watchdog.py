"""Runs games on threads of their own, so that one that is stuck can be left behind."""

import ctypes
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable
from queue import Empty, SimpleQueue

Job = tuple[int, Callable[[], None]]  # with a number that tells it from the others


class Watchdog:
    """Jobs of one lane run in order on one thread, as a database connection may demand. Lanes run side by side.

    The threads never keep the process from exiting.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._lanes: dict[Hashable, _Lane] = {}
        self._busy: dict[_Lane, Hashable] = {}
        self._reports: SimpleQueue[_Lane] = SimpleQueue()

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.stop()

    @property
    def progressed(self) -> bool:
        """Whether any job of the current `run` has ended."""
        return any(lane.progressed for lane in self._lanes.values())

    def interrupt(self) -> None:
        """Stop the lanes that are still at work, as they are after an error."""
        for name in self._busy.values():
            self._lanes.pop(name).stop()
        self._busy.clear()

    def run(self, jobs: Iterable[tuple[Hashable, Job]]) -> Generator[int, None, None]:
        """Run each job in its lane, and yield the numbers of those that are given up."""
        queues: dict[Hashable, deque[Job]] = {}
        for lane in self._lanes.values():
            lane.progressed = False
        for name, job in jobs:
            queues.setdefault(name, deque()).append(job)
        busy = self._busy = {self._start(name, queue): name for name, queue in queues.items()}
        while busy:
            slowest = min(busy, key=lambda lane: lane.current[1])
            try:
                lane = self._reports.get(timeout=max(0, slowest.current[1] + self._timeout - time.monotonic()))
            except Empty:
                if (left := slowest.give_up(self._timeout)) is not None:
                    name = busy.pop(slowest)
                    del self._lanes[name]
                    busy[fresh := self._start(name, left)] = name
                    fresh.progressed |= slowest.progressed
                    yield slowest.current[0]
                continue
            if lane in busy:  # or else it was given up, and this is its late answer
                del busy[lane]
                if error := lane.error:
                    lane.error = None
                    raise error

    def _start(self, name: Hashable, jobs: deque[Job]) -> "_Lane":
        if name not in self._lanes:
            self._lanes[name] = _Lane(self._reports)
        self._lanes[name].take(jobs)
        return self._lanes[name]


class _Lane:
    def __init__(self, reports: "SimpleQueue[_Lane]") -> None:
        self._reports, self._lock = reports, threading.Lock()
        self._inbox: SimpleQueue[deque[Job] | None] = SimpleQueue()
        self._jobs: deque[Job] = deque()
        self._working = self.progressed = False
        self.current = (-1, time.monotonic())  # the job in hand, and since when
        self.error: BaseException | None = None
        self._thread = threading.Thread(target=self._serve, name="sparring-game", daemon=True)
        self._thread.start()

    def take(self, jobs: deque[Job]) -> None:
        self._jobs, self.current = jobs, (-1, time.monotonic())
        self._inbox.put(jobs)

    def give_up(self, timeout: float) -> deque[Job] | None:
        """If the job in hand is overdue, stop and hand back the jobs behind it."""
        with self._lock:
            if not self._working or time.monotonic() - self.current[1] < timeout:
                return None
            left = deque(self._jobs)
            self._jobs.clear()
        self.stop()
        return left

    def stop(self) -> None:
        with self._lock:
            self._jobs.clear()
            self._inbox.put(None)
            if self._working:  # this ends a loop in Python, which would else hold the interpreter for good
                thread = ctypes.c_ulong(self._thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))

    def _serve(self) -> None:
        while (jobs := self._inbox.get()) is not None:
            try:
                while work := self._next(jobs):
                    work()
                    self.progressed = True
            except BaseException as error:
                self._working, self.error = False, error
            self._reports.put(self)

    def _next(self, jobs: deque[Job]) -> Callable[[], None] | None:
        with self._lock:
            self._working = bool(jobs)
            if not jobs:
                return None
            number, work = jobs.popleft()
            self.current = (number, time.monotonic())
            return work
