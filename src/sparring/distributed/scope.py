"""Which workers the command in progress has."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING

from sparring.core.errors import SparringError, extras_explained

if TYPE_CHECKING:
    from sparring.distributed.crew import Crew
    from sparring.distributed.parcels import Packer


class Workers:
    """Ray is started when there is first something for it to do. A cluster is joined at once, as that may fail.

    Attributes:
        apart: Whether they may have disks of their own.
    """

    def __init__(self, count: int, cluster: str | None, stack: ExitStack) -> None:
        with extras_explained():
            ray = import_module("ray")
        from sparring.distributed.cluster import joined, live_nodes, usual_count

        self.apart, self._stack = bool(cluster) or ray.is_initialized(), stack
        self._said: set[str] = set()
        if self.apart:
            stack.enter_context(joined(cluster))
        self.count = count or usual_count(live_nodes())

    @cached_property
    def packer(self) -> "Packer":
        from sparring.distributed.parcels import Packer

        return Packer(with_files=self.apart)

    @cached_property
    def crew(self) -> "Crew":
        from sparring.distributed.cluster import started
        from sparring.distributed.crew import Crew

        if not self.apart:
            self._stack.enter_context(started(self.count))
        crew = Crew(self.count, self.packer, self.say, apart=self.apart)
        self._stack.callback(crew.dismiss)
        return crew

    @property
    def unheard_of(self) -> bool:
        return "crew" not in vars(self) and not self._said

    def say(self, notice: str) -> None:
        """Once, however many batches or workers give cause for it."""
        if notice not in self._said:
            self._said.add(notice)
            logging.getLogger("sparring").warning("%s", notice)


WORKERS: ContextVar[Workers | None] = ContextVar("workers", default=None)


@contextmanager
def using_workers(count: int, cluster: str | None = None) -> Iterator[None]:
    """All that is played inside is spread over so many. With neither, an outer command's workers stay in use."""
    if not isinstance(count, int) or count < 0:
        raise SparringError(f"workers must be a whole number, 0 or more, not {count!r}.")
    if cluster == "":
        raise SparringError("The cluster's address is empty. Give HOST:PORT, or auto.")
    if not (count or cluster):
        yield
        return
    with ExitStack() as stack:
        workers = Workers(count, cluster, stack)
        stack.callback(WORKERS.reset, WORKERS.set(workers))
        yield
        if workers.unheard_of:
            workers.say("No worker was started, as there were no episodes to spread.")


@contextmanager
def without_workers() -> Iterator[None]:
    token = WORKERS.set(None)
    try:
        yield
    finally:
        WORKERS.reset(token)


def say_kept_here(reason: str, what: str = "episodes") -> None:
    if workers := WORKERS.get():
        workers.say(f"Some {what} stay in this process, as {reason}.")
