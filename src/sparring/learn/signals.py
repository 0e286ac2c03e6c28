"""Signal handling: Ctrl-C and SIGTERM ask the loop to stop where it can save, and errors say what was saved."""

import logging
import shlex
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain
from types import FrameType

from sparring.core.errors import Interrupted, SparringError
from sparring.distributed import ranks
from sparring.runs import Run
from sparring.runs.workspace import Workspace

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_RECEIVED: ContextVar[list[int]] = ContextVar("signals")


@contextmanager
def stop_requests(*, defer: bool = True) -> Iterator[Callable[[], int | None]]:
    """Handle Ctrl-C and SIGTERM. Yields a function that gives the signal, once any rank has had one.

    A second Ctrl-C raises at once, as both signals do without `defer`. An outer call sees those of an inner one: a run
    that gets a signal in its last update ends as if it had got none, yet a comparison's next run must not start.
    """
    received = _RECEIVED.get([])

    def note(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if not defer:
            raise Interrupted("Stopped.", number)
        if len(received) > 1 and number == signal.SIGINT:
            raise KeyboardInterrupt
        logging.getLogger("sparring").warning("Stopping after this update. Press Ctrl-C again to stop now.")

    token = _RECEIVED.set(received)
    allowed = threading.current_thread() is threading.main_thread()  # Python's rule for signal handlers
    previous = {number: signal.signal(number, note) for number in _SIGNALS if allowed}
    try:
        yield lambda: next(chain.from_iterable(ranks.all_gather(received)), None)
    finally:
        _RECEIVED.reset(token)
        for number, handler in previous.items():
            signal.signal(number, handler)


def saved_and_stopped(run: Run, update: int, number: int) -> Interrupted:
    return Interrupted(f"Saved update {update}; {_how_to_resume(run)}", number)


@contextmanager
def resume_explained(run: Run) -> Iterator[None]:
    """Add to any error or interrupt how to resume the run."""
    try:
        yield
    except Interrupted:
        raise
    except KeyboardInterrupt:
        raise Interrupted(f"Stopped. The last checkpoint stands; {_how_to_resume(run)}", signal.SIGINT) from None
    except SparringError as error:
        raise SparringError(f"{error} What was saved stands; {_how_to_resume(run)}") from error


@contextmanager
def old_work_stands(folder: Workspace) -> Iterator[None]:
    """Add to any error or interrupt that the folder's old work has not been replaced."""
    stands = f"The {folder.holds} in {folder.path} is as it was."
    try:
        yield
    except KeyboardInterrupt as stop:
        raise Interrupted(f"Stopped. {stands}", getattr(stop, "signal", signal.SIGINT)) from None
    except SparringError as error:
        raise SparringError(f"{error} {stands}") from error


def _how_to_resume(run: Run) -> str:
    return f"resume with: sparring train --resume {shlex.quote(str(run.path))}"
