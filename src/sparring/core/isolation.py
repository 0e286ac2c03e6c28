"""Calls in a worker process, for code that only a kill can stop."""

import multiprocessing
import os
import threading
from collections.abc import Callable
from contextlib import closing
from functools import partial, wraps
from inspect import iscoroutinefunction
from multiprocessing.connection import Connection
from traceback import FrameSummary
from typing import Any, ParamSpec, TypeVar

from sparring.core.errors import CRASH, Overdue, SparringError, add_frames, definition_of, frames_of

P = ParamSpec("P")
T = TypeVar("T")
_POLL = 0.2  # seconds: a thread can be broken off only between two waits


def isolated(function: Callable[P, T]) -> Callable[P, T]:
    """A decorator that runs each call in a forked process, which is killed when the step's `timeout` is up.

    Use it on a tool or a reward that may hang or crash inside C, or that runs code which a model wrote. The call sees
    all that this process holds, but what it changes in memory is lost, and it cannot use CUDA. Its result must pickle.
    """
    if iscoroutinefunction(function) or "fork" not in multiprocessing.get_all_start_methods():
        raise SparringError("`isolated` takes a function that is not async, and needs Linux or macOS.")

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            result: T = _in_a_fork(partial(function, *arguments, **keywords))
        except (Overdue, ChildProcessError) as error:
            if definition := definition_of(function):
                add_frames(error, [definition])
            raise
        return result

    return call


def _in_a_fork(work: Callable[[], Any]) -> Any:
    reader, writer = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=_answer, args=(work, writer))
    with closing(reader), closing(writer):
        process.start()
        try:
            while process.is_alive() and not reader.poll(_POLL):
                pass
            if not reader.poll():
                raise ChildProcessError(f"The process of the call ended with status {process.exitcode}")
            result, error, frames = reader.recv()
            process.join(_POLL)  # it still has to flush what it printed
        finally:
            process.kill()
            process.join()
    if error is not None:
        raise add_frames(error, [FrameSummary(*frame) for frame in frames])
    return result


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _answer(work: Callable[[], Any], writer: Connection) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        writer.send((work(), None, []))
    except CRASH as error:
        writer.send((None, error, [(frame.filename, frame.lineno, frame.name) for frame in frames_of(error)]))
    except KeyboardInterrupt:  # the caller got it too
        pass
