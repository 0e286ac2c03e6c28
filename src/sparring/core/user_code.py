"""Guards round a user's code in our process: its `sys.exit`, its working directory, and interrupting it."""

import inspect
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from traceback import FrameSummary
from types import FrameType
from typing import Any

from sparring.core.errors import Fatal, Overdue, SparringError, cause_of

HUNG = threading.Event()  # set once a call has been given up
IN_BACKGROUND = ContextVar("in_background", default=False)  # true for what the rollout thread of a run calls
_ADVICE = "With max_staleness, episodes are played on another thread. Change that code, or set max_staleness=0."
# What Python's `signal`, SQLite and Math-Verify raise on any thread but the one that they belong to.
_NEEDS_ITS_THREAD = re.compile("only works in main thread|in that same thread|support threaded environment")
_moved: dict[str, str] = {}  # from our working directory to the one that the user's code changed to


@contextmanager
def user_code(what: str) -> Iterator[None]:
    """Around a call of code that may be a user's. `what` opens the error that its `sys.exit` becomes."""
    ours = _working_directory()
    if ours in _moved:
        with suppress(OSError):  # it may have been a temporary one
            os.chdir(_moved[ours])
    try:
        yield
    except SystemExit as error:
        raise SparringError(f"{what} tried to end the process: {cause_of(error)}.") from error
    finally:
        theirs = _working_directory()
        if theirs == ours:
            _moved.pop(ours, None)
        elif ours:
            _moved[ours] = theirs
            os.chdir(ours)


def refuse_if_bound_to_thread(crash: BaseException) -> None:
    """Raise if the rollout thread is to blame for this crash, which would otherwise count against the agent."""
    if IN_BACKGROUND.get() and _NEEDS_ITS_THREAD.search(str(crash)):
        raise Fatal(f"Your code needs the main thread. {cause_of(crash).rstrip('.')}. {_ADVICE}") from crash


def refuse_changed_directory() -> None:
    """All threads have one working directory, so `user_code` cannot go to the user's and back on two at once."""
    if _working_directory() in _moved:
        raise Fatal(f"Your code changes the working directory, which the trainer shares. {_ADVICE}")


def is_ours(thing: Any) -> bool:
    """Whether this function, class or object's class is part of Sparring. What a wrapper wraps decides."""
    return str(getattr(inspect.unwrap(thing), "__module__", "")).startswith("sparring.")


def frames_below(caller: FrameType | None, frame: FrameType | None) -> list[FrameType]:
    """The calls that lead from `caller` down to `frame`. Empty if `caller` is not among its callers."""
    frames: list[FrameType] = []
    while frame and frame is not caller:
        frames.insert(0, frame)
        frame = frame.f_back
    return frames if frame else []


def summary_of(frames: Iterable[FrameType]) -> list[FrameSummary]:
    return [FrameSummary(f.f_code.co_filename, f.f_lineno, f.f_code.co_name, lookup_line=False) for f in frames]


def allow_breaking_off() -> None:
    """Let `break_off` work on this thread, which slows its Python code. A debugger's own tracing is left as it is."""
    if sys.gettrace() is None:
        sys.settrace(_no_trace)


def stop_breaking_off() -> None:
    if sys.gettrace() is _no_trace:
        sys.settrace(None)


def break_off(frames: list[FrameType]) -> None:
    """Raise Overdue at the next line that any of these frames runs, as a debugger would stop there."""
    for frame in frames:
        frame.f_trace = _raise_overdue


def _no_trace(frame: FrameType, event: str, argument: Any) -> None:
    return None


def _raise_overdue(frame: FrameType, event: str, argument: Any) -> Any:
    if event == "line":
        raise Overdue
    return _raise_overdue


def _working_directory() -> str:
    """Empty if it has been deleted."""
    try:
        return os.getcwd()  # noqa: PTH109 (a Path would cost more than a step of a fast game)
    except OSError:
        return ""
