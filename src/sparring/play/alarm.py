"""Runs games on the main thread, and breaks into one that is stuck with a signal."""

import signal
import threading
from collections.abc import Generator, Hashable, Iterable

from sparring.play.watchdog import Job, Watchdog

_AGAIN = 0.5  # seconds, in case a bare `except` swallows the first


class _Overdue(BaseException):
    pass


class Alarm:
    """Does a `Watchdog`'s work without a thread, which an SQLite connection or a library's own timeout would not bear.

    With a `timeout` of 0 it sets no alarm.

    Attributes:
        progressed: Whether any job of the current `run` has ended.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout, self.progressed, self._rang = timeout, False, False

    @staticmethod
    def available() -> bool:
        """Not on Windows, on another thread, or while somebody else has an alarm set."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        return on_main_thread and hasattr(signal, "setitimer") and not signal.getitimer(signal.ITIMER_REAL)[0]

    def close(self) -> None:
        """Nothing runs between two calls."""

    interrupt = close

    def run(self, jobs: Iterable[tuple[Hashable, Job]]) -> Generator[int, None, None]:
        """Run the jobs in order, and yield the numbers of those that are given up."""
        self.progressed = False
        if not self._timeout:
            for _, (_, work) in jobs:
                work()
            return
        usual = signal.signal(signal.SIGALRM, self._ring)
        try:
            for _, job in jobs:
                if self._in_time(job):
                    self.progressed = True
                else:
                    yield job[0]
        finally:
            signal.signal(signal.SIGALRM, usual)

    def _in_time(self, job: Job) -> bool:
        self._rang = False
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, self._timeout, _AGAIN)
                job[1]()
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except _Overdue:
            signal.setitimer(signal.ITIMER_REAL, 0)  # it may have come just before the line above
        return not self._rang

    def _ring(self, *details: object) -> None:
        self._rang = True
        raise _Overdue


def watch(timeout: float, concurrency: int = 1) -> Alarm | Watchdog:
    """What runs a game's steps. Use it with `contextlib.closing`."""
    if concurrency == 1 and (not timeout or Alarm.available()):
        return Alarm(timeout)
    return Watchdog(timeout or threading.TIMEOUT_MAX / 2)
