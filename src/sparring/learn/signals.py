"""Ctrl-C and SIGTERM ask the loop to stop where it can save."""

import logging
import shlex
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from sparring.core.errors import Interrupted, SparringError
from sparring.runs import Run
from sparring.runs.workspace import Workspace

# Hearing of Ctrl-C and SIGTERM while another handler is in charge of them.


@contextmanager
def overheard_stops() -> Iterator[Callable[[], int | None]]:
    """Yields a function that gives the first such signal so far. Meanwhile SIGTERM acts as Ctrl-C does.

    A run that gets a signal in its last update ends as if it had got none, yet the next run must not start.
    Python writes each signal to the wake-up socket, whichever handler takes it.
    """
    if threading.current_thread() is not threading.main_thread():  # Python's rule for signal handlers
        yield lambda: None
        return
    reader, writer = socket.socketpair()
    heard: list[int] = []

    def first() -> int | None:
        with suppress(BlockingIOError):
            heard.extend(number for number in reader.recv(2**16) if number in (signal.SIGINT, signal.SIGTERM))
        return heard[0] if heard else None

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


_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Yields a list that holds the signal once one has come. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)
        logging.getLogger("sparring").warning("Stopping after this update. Press Ctrl-C again to stop now.")

    allowed = threading.current_thread() is threading.main_thread()  # Python's rule for signal handlers
    previous = {number: signal.signal(number, note) for number in _SIGNALS if allowed}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def saved_and_stopped(run: Run, update: int, number: int) -> Interrupted:
    return Interrupted(f"Saved update {update}; {_how_to_resume(run)}", number)


@contextmanager
def resume_explained(run: Run) -> Iterator[None]:
    """Whatever stops the run says how to go on with it."""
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
    """Whatever stops new work before it has replaced the old says that it has not."""
    stands = f"The {folder.holds} in {folder.path} is as it was."
    try:
        yield
    except KeyboardInterrupt as stop:
        raise Interrupted(f"Stopped. {stands}", getattr(stop, "signal", signal.SIGINT)) from None
    except SparringError as error:
        raise SparringError(f"{error} {stands}") from error


def _how_to_resume(run: Run) -> str:
    return f"resume with: sparring train --resume {shlex.quote(str(run.path))}"
