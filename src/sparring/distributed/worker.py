"""One worker's process."""

import gc
import logging
import os
import pickle
import sys
import tempfile
import traceback
from collections.abc import Callable, Collection, Sequence
from importlib.metadata import version
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray import cloudpickle

from sparring.core.errors import SparringError, cause_of, extras_explained
from sparring.distributed import shelf
from sparring.policies.wrappers import ON_WORKER, DriverOnly


class Driver(NamedTuple):
    """What a worker takes over from the process that hires it."""

    version: str
    folder: str
    import_paths: Sequence[str]
    apart: bool


class Errand(NamedTuple):
    """An order, by the keys of its parcels.

    Attributes:
        enclosed: Those that come with it.
        alive: Those to keep on the shelf.
        post: Where to leave word of its progress, and under which number.
    """

    call: str
    models: Sequence[tuple[str, str]]
    enclosed: Sequence[str]
    alive: Collection[str]
    post: tuple[Any, int] | None


class Post:
    """Holds the workers' messages until the driver collects them. A worker that is busy can answer no call."""

    def __init__(self) -> None:
        self._messages: list[tuple[int, Any]] = []

    def leave(self, number: int, message: Any) -> None:
        self._messages.append((number, message))

    def collect(self) -> list[tuple[int, Any]]:
        messages, self._messages = self._messages, []
        return messages


class _Cancelled(BaseException):
    pass


class Worker:
    """It keeps nothing that cannot be sent again, so any other can take over its work."""

    def __init__(self) -> None:
        gc.set_threshold(20_000)  # as the command line does
        os.environ[ON_WORKER] = "1"
        self._notices = BufferingHandler(sys.maxsize)
        logging.getLogger("sparring").addHandler(self._notices)
        self._assigned: dict[str, str] = {}
        self._mirror: tempfile.TemporaryDirectory[str] | None = None

    def settle(self, driver: Driver) -> tuple[bytes, list[str]]:
        return self._answer(lambda: self._settle(driver))

    def run(self, errand: Errand, *contents: bytes) -> tuple[bytes, list[str]]:
        return self._answer(lambda: self._run(errand, contents))

    def answer_roll(self) -> tuple[bytes, list[str]]:
        return self._answer(lambda: None)

    def leave(self) -> None:
        if self._mirror:
            self._mirror.cleanup()

    def _settle(self, driver: Driver) -> None:
        if driver.version != (own := version("sparring")):
            raise SparringError(
                f"A node of the cluster has Sparring {own}, and this is {driver.version}. "
                "Install the same version on all."
            )
        if driver.apart:
            self._mirror = tempfile.TemporaryDirectory(prefix="sparring-", ignore_cleanup_errors=True)
            shelf.root = str(Path(self._mirror.name).resolve())
            Path(shelf.root + driver.folder).mkdir(parents=True, exist_ok=True)
        else:
            sys.path[:] = dict.fromkeys([*driver.import_paths, *sys.path])
        os.chdir(shelf.root + driver.folder)

    def _run(self, errand: Errand, contents: Sequence[bytes]) -> Any:
        for key in shelf.things.keys() - errand.alive:
            del shelf.things[key]
            if self._assigned.pop(key, None) is not None:
                gc.collect()  # a model refers to itself
        for key, content in zip(errand.enclosed, contents, strict=True):
            if key not in shelf.things:
                shelf.things[key] = pickle.loads(content)
        for model, weights in errand.models:
            if self._assigned.get(model) != weights:
                self._assigned[model] = weights
                if weights:
                    shelf.assign(shelf.take(model), shelf.take(weights))
        function, argument = shelf.take(errand.call)
        return function(argument, lambda message: _report(errand.post, message))

    def _answer(self, work: Callable[[], Any]) -> tuple[bytes, list[str]]:
        """The pickle of what came of it, be that an error, and the notices so far."""
        try:
            with extras_explained():
                outcome = work()
        except (SparringError, DriverOnly, _Cancelled) as error:
            outcome = error
        except Exception as error:
            outcome = SparringError(f"A worker stopped with {cause_of(error).rstrip('.')}.")
            outcome.add_note("".join(traceback.format_exception(error)))
        notices, self._notices.buffer = [record.getMessage() for record in self._notices.buffer], []
        if isinstance(outcome, SparringError) and shelf.root:
            outcome.args = (str(outcome).replace(shelf.root, ""),)
        try:
            return cloudpickle.dumps(outcome, 5), notices
        except Exception as error:
            return pickle.dumps(DriverOnly(f"what a policy remembers or records cannot be copied ({error})")), notices


def _report(post: tuple[Any, int] | None, message: Any) -> None:
    """Unlike a kill, this way of stopping lets the games close what they have opened."""
    if ray.get_runtime_context().is_canceled():
        raise _Cancelled
    if post:
        ray.get(post[0].leave.remote(post[1], message))
