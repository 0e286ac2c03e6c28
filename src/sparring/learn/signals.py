"""Signal handling: Ctrl-C and SIGTERM ask the loop to stop where it can save, and errors say what was saved."""

import logging
import shlex
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from types import FrameType

from sparring.core.errors import Interrupted, SparringError
from sparring.distributed import ranks
from sparring.runs import Run
from sparring.runs.workspace import Workspace

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def watching_signals() -> Iterator[Callable[[], int | None]]:
    """Record Ctrl-C and SIGTERM, whichever handler takes them. Yields a function that gives the first so far.

    Meanwhile SIGTERM acts as Ctrl-C does.
    A run that gets a signal in its last update ends as if it had got none, yet the next run must not start.
    Python writes each signal to the wake-up socket.
    """
    if threading.current_thread() is not threading.main_thread():  # Python's rule for signal handlers
        yield lambda: None
        return
    reader, writer = socket.socketpair()
    received: list[int] = []

    def first() -> int | None:
        with suppress(BlockingIOError):
            received.extend(number for number in reader.recv(2**16) if number in _SIGNALS)
        return received[0] if received else None

    with reader, writer:
        reader.setblocking(False)
        writer.setblocking(False)
        wakeup = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            yield first
        finally:
            signal.signal(signal.SIGTERM, handler)
            signal.set_wakeup_fd(wakeup)


@contextmanager
def stop_requests() -> Iterator[Callable[[], int | None]]:
    """Defer Ctrl-C and SIGTERM. Yields a function that gives the signal, once any rank has had one.

    A second Ctrl-C stops at once.
    """
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)
        logging.getLogger("sparring").warning("Stopping after this update. Press Ctrl-C again to stop now.")

    allowed = threading.current_thread() is threading.main_thread()  # Python's rule for signal handlers
    previous = {number: signal.signal(number, note) for number in _SIGNALS if allowed}
    try:
        yield lambda: next(chain.from_iterable(ranks.all_gather(received)), None)
    finally:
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
