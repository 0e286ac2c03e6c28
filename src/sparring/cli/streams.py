"""Keeps a command's standard output and exit status apart from those of the user's code that it runs."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from contextvars import ContextVar
from functools import cache, wraps
from traceback import extract_stack
from typing import Any, NoReturn, TextIO

from sparring.core.errors import SparringError, cause_of, frames_of, is_our_file, place_of
from sparring.core.user_code import HUNG

_SECONDS_TO_EXIT = 5
OUTPUT: ContextVar[TextIO | None] = ContextVar("OUTPUT", default=None)  # for results, whatever `sys.stdout` becomes


def guarded(command: Callable[..., None]) -> Callable[..., None]:
    """The command, in which a user's `sys.exit` is an error, and whose `--json` is all that reaches stdout."""

    @wraps(command)
    def run(**options: Any) -> None:
        with _output_kept(reserved=options.get("as_json", False)), _no_silent_exit():
            try:
                command(**options)
            except SystemExit as error:
                if is_our_file(frames_of(error)[-1].filename):
                    raise
                raise SparringError(f"Your code tried to end the process: {cause_of(error)}.") from error

    return run


@contextmanager
def exit_bounded() -> Iterator[None]:
    """Python waits for all threads and child processes when it exits, also for those of a call that was given up."""
    try:
        yield
    except SystemExit as end:
        if HUNG.is_set() and sys.stderr is sys.__stderr__:  # or else another program has called the command
            timer = threading.Timer(_SECONDS_TO_EXIT, os._exit, [end.code or 0])
            timer.daemon = True
            timer.start()
        raise


@contextmanager
def _no_silent_exit() -> Iterator[None]:
    """No handler sees `os._exit`, and its status 0 would pass for success. A forked child's is its own."""
    exit_now, process = os._exit, os.getpid()

    def exit_as_failure(status: int) -> NoReturn:
        if os.getpid() == process:
            said = f"Error: Your code ended the process: os._exit({status}) ({place_of(extract_stack(limit=2)[0])})."
            print(said, file=sys.stderr, flush=True)
            status = status or 2
        exit_now(status)

    os._exit = exit_as_failure
    try:
        yield
    finally:
        os._exit = exit_now


@contextmanager
def _output_kept(*, reserved: bool) -> Iterator[None]:
    """If stdout is `reserved`, all other prints go to stderr, also those of C code and of child processes."""
    output = _take_stdout() if reserved and sys.stdout is sys.__stdout__ else sys.stdout
    token = OUTPUT.set(output)
    try:
        with redirect_stdout(sys.stderr) if reserved else nullcontext():
            yield
    finally:
        OUTPUT.reset(token)


@cache
def _take_stdout() -> TextIO:
    """The descriptor is never put back, as C flushes its buffer only when the process exits."""
    sys.stdout.flush()
    output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return output
