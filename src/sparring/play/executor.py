"""The seam between the runner and an executor that plays episodes in other processes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from importlib import import_module
from typing import Protocol, TypeVar

from sparring.core.errors import SparringError, extras_explained
from sparring.play.config import EpisodeSpec

T = TypeVar("T")
Progress = Callable[[int], None]  # is told how many more episodes have ended
Play = Callable[[Sequence[EpisodeSpec], Progress], list[T]]  # gives one result for each spec


class Executor(Protocol):
    """Plays episodes in other processes. `distributed.WorkerPool` does so on Ray."""

    def play(self, play: Play[T], specs: Sequence[EpisodeSpec], progress: Progress) -> dict[int, T]:
        """The results of `play`, by index in `specs`. Episodes that only the driver can play are left out."""

    def warn(self, notice: str) -> None:
        """Log a notice once, however many batches give cause for it."""


EXECUTOR: ContextVar[Executor | None] = ContextVar("executor", default=None)


def spread(specs: Sequence[EpisodeSpec], progress: Progress, here: Play[T], away: Play[T] | None = None) -> list[T]:
    """What `here(specs, progress)` returns, but from the workers if there are any. They call `away`, if it is given."""
    executor = EXECUTOR.get()
    if executor is None:
        return here(specs, progress)
    results = executor.play(away or here, specs, progress)
    if left := [index for index in range(len(specs)) if index not in results]:
        with without_workers():  # a policy that searches plays episodes of its own
            results |= zip(left, here([specs[index] for index in left], progress), strict=True)
    return [results[index] for index in range(len(specs))]


@contextmanager
def using_workers(count: int, cluster: str | None = None) -> Iterator[None]:
    """Spread all that is played inside over Ray workers. With neither argument, an outer command's stay in use."""
    if not isinstance(count, int) or count < 0:
        raise SparringError(f"workers must be a whole number, 0 or more, not {count!r}.")
    if cluster == "":
        raise SparringError("The cluster's address is empty. Give HOST:PORT, or auto.")
    if not (count or cluster):
        yield
        return
    with extras_explained():
        import_module("ray")
    backend = import_module("sparring.distributed.pool")  # by name, as a catalogue entry is: it is a higher layer
    with backend.WorkerPool(count, cluster) as pool, _using(pool):
        yield


def without_workers() -> AbstractContextManager[None]:
    """Play all that is inside in this process."""
    return _using(None)


def say_kept_here(reason: str, what: str = "episodes") -> None:
    """Tell a user who asked for workers why some work stays on the driver."""
    if executor := EXECUTOR.get():
        executor.warn(f"Some {what} stay in this process, as {reason}.")


@contextmanager
def _using(executor: Executor | None) -> Iterator[None]:
    token = EXECUTOR.set(executor)
    try:
        yield
    finally:
        EXECUTOR.reset(token)
