"""A pool of Ray actors that play a batch's episodes, or run any other tasks, and survive the loss of a node."""

import gc
import logging
import os
import pickle
import sys
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from importlib.metadata import version
from logging.handlers import BufferingHandler
from math import ceil
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError
from ray.util.queue import Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sparring.core.errors import SparringError, cause_of, extras_explained
from sparring.distributed import cluster
from sparring.distributed.files import MIRROR, Uploads
from sparring.distributed.payloads import Payload, Serializer
from sparring.games.base import GameInfo
from sparring.play.config import EpisodeSpec
from sparring.play.executor import Play, Progress, T, say_kept_here
from sparring.policies.base import PolicyInfo
from sparring.policies.wrappers import ON_WORKER, PERSON, DriverOnly

_VERSION = version("sparring")
_TRIES = 3  # of one task
_POLL, _PATIENCE, _GRACE = 0.2, 60, 5  # seconds
_NO_ROOM = "Waiting for a worker to start. Each needs {num_cpus} free CPUs and {num_gpus} free GPUs on one node."


class Worker:
    """The actor. It keeps nothing that cannot be fetched again, so Ray may restart it, and another take its task."""

    def __init__(self, cwd: Path, import_paths: Sequence[str], *, shared_disk: bool) -> None:
        gc.set_threshold(20_000)  # as the command line does
        os.environ[ON_WORKER] = "1"
        self._log = BufferingHandler(sys.maxsize)
        logging.getLogger("sparring").addHandler(self._log)
        if shared_disk:
            sys.path[:] = dict.fromkeys([*import_paths, *sys.path])
            os.chdir(cwd)
        else:
            MIRROR.open(cwd)

    def version(self) -> str:
        return _VERSION

    def run(self, index: int, call: Payload, keep: set[str], uploads: Uploads | None, queue: Queue | None) -> Any:
        """The pickle of the task's result or its error, and what it logged."""

        def progress(message: Any) -> None:
            if ray.get_runtime_context().is_canceled():
                raise _Cancelled
            if queue is not None:
                queue.put((index, message))

        try:
            with extras_explained():
                if uploads:
                    MIRROR.sync(uploads)
                function, argument = call.load(keep)
                result = function(argument, progress)
        except (SparringError, DriverOnly, _Cancelled) as error:
            result = error
        except Exception as error:
            result = SparringError(f"A worker stopped with {cause_of(error).rstrip('.')}.")
            result.add_note("".join(traceback.format_exception(error)))
        if isinstance(result, SparringError):
            result.args = (str(result).replace(MIRROR.root, ""),)
        notices, self._log.buffer = [record.getMessage() for record in self._log.buffer], []
        try:
            return cloudpickle.dumps(result, 5), notices
        except Exception as error:
            return pickle.dumps(DriverOnly(f"what a policy remembers or records cannot be copied ({error})")), notices

    def close(self) -> None:
        MIRROR.close()


class _Cancelled(BaseException):
    """Unlike a kill, it lets the games close what they have opened."""


class WorkerPool(ExitStack):
    """The executor on Ray. A cluster is joined at once, as that may fail; a local Ray starts with the first task.

    Attributes:
        uploads: The user's files, unless the workers are known to share this machine's disk.
    """

    def __init__(self, count: int, address: str | None) -> None:
        super().__init__()
        self.uploads = Uploads() if address or ray.is_initialized() else None
        if self.uploads:
            self.enter_context(cluster.joined(address))
        self.count = count or cluster.default_count(cluster.live_nodes())
        self.serializer = Serializer(self.uploads)
        self._actors: list[Any] = []
        self._idle: deque[Any] = deque()
        self._pings: dict[ray.ObjectRef, Any] = {}  # of the actors that are starting, or have yet to show they live
        self._warned: set[str] = set()
        self.push(self._close)

    def warn(self, notice: str) -> None:
        if notice not in self._warned:
            self._warned.add(notice)
            logging.getLogger("sparring").warning("%s", notice)

    def play(self, play: Play[T], specs: Sequence[EpisodeSpec], progress: Progress) -> dict[int, T]:
        if self.uploads:
            self.uploads.drop_deleted()
        batch: dict[int, Payload] = {}
        groups = self._sendable_groups(specs, batch)
        evenly = any(_gains_from_batches(specs[group[0]]) for group in groups)
        chunks, calls = [], []
        for chunk in split(groups, self.count, evenly=evenly):
            try:
                calls.append(self.serializer.dump((play, [specs[i] for i in chunk]), "what they start from", batch))
                chunks.append(chunk)
            except DriverOnly as reason:
                say_kept_here(str(reason))
        results: dict[int, T] = {}
        for index, result in self.map_unordered(len(calls), calls.__getitem__):
            results |= zip(chunks[index], result, strict=True)
            progress(len(result))
        return results

    def map_unordered(
        self,
        count: int,
        call: Callable[[int], Payload],
        on_progress: Callable[[int, Any], None] | None = None,
        what: str = "episodes",
    ) -> Iterator[tuple[int, Any]]:
        """Yield each task's index with its result, exactly once. Those that only the driver can do are left out.

        `call(index)` gives the payload of a function and its argument, anew for each try, so lost work need not start
        from the beginning. The worker calls `function(argument, progress)`, and `on_progress` gets what it reports.

        Ray's `max_task_retries` would wait for the same actor, for ever if its node is gone. So a lost task is queued.
        """
        if count and not self._actors:
            self._start()
        queue = self._queue if count and on_progress else None
        waiting, losses = deque(range(count)), Counter[int]()
        running: dict[ray.ObjectRef, tuple[Any, int]] = {}
        last_busy = time.monotonic()
        try:
            while waiting or running:
                while waiting and self._idle:
                    index = waiting.popleft()
                    task, actor = call(index).put_parts(), self._idle.popleft()
                    running[actor.run.remote(index, task, self.serializer.alive(), self.uploads, queue)] = actor, index
                if running:
                    last_busy = time.monotonic()
                elif time.monotonic() - last_busy > _PATIENCE:
                    self.warn(_NO_ROOM.format(**self._resources))
                done = self._wait(list(running))
                if on_progress:
                    self._relay(on_progress)
                if done:
                    actor, index = running.pop(done)
                    try:
                        yield from self._result(done, actor, index, what)
                    except RayError as error:
                        losses[index] += 1
                        waiting.appendleft(index)
                        self._recover(actor, losses[index], error)
        finally:
            for ref, (actor, _) in running.items():
                ray.cancel(ref)
                self._ping(actor)

    @cached_property
    def _queue(self) -> Queue:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        queue = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})
        self.callback(queue.shutdown, force=True)
        return queue

    def _start(self) -> None:
        if not self.uploads:
            self.enter_context(cluster.started(self.count))
        self._resources = cluster.resources_per_worker(cluster.live_nodes(), self.count)
        remote = ray.remote(max_restarts=-1, scheduling_strategy="SPREAD", **self._resources)(Worker)
        self._actors = [remote.remote(Path.cwd(), sys.path, shared_disk=not self.uploads) for _ in range(self.count)]
        self.callback(self._stop)
        for actor in self._actors:
            self._ping(actor)

    def _stop(self) -> None:
        closing = [actor.close.remote() for actor in self._actors]
        ray.wait(closing, num_returns=len(closing), timeout=_GRACE)
        for actor in self._actors:
            ray.kill(actor)

    def _close(self, error: Any, *_: Any) -> None:
        if not (error or self._actors or self._warned):
            self.warn("No worker was started, as there were no episodes to spread.")

    def _ping(self, actor: Any) -> None:
        """The actor gets no task until it has answered, which it does once it has started and is free."""
        self._pings[actor.version.options(max_task_retries=-1).remote()] = actor

    def _wait(self, running: list[ray.ObjectRef]) -> ray.ObjectRef | None:
        """A task that has ended, if any. It waits only briefly, so that signals and progress are seen to."""
        done, _ = ray.wait([*self._pings, *running], timeout=_POLL)
        if not done or done[0] in running:
            return next(iter(done), None)
        try:
            theirs = ray.get(done[0])
        except RayError as error:
            raise SparringError(
                "A worker cannot start. Each node needs the same Python, Ray and Sparring as this one. "
                f"Ray says: {str(error).strip().splitlines()[-1]}"
            ) from error
        if theirs != _VERSION:
            raise SparringError(
                f"A node of the cluster has Sparring {theirs}, and this is {_VERSION}. Install the same version on all."
            )
        self._idle.append(self._pings.pop(done[0]))
        return None

    def _relay(self, on_progress: Callable[[int, Any], None]) -> None:
        for index, message in self._queue.get_nowait_batch(self._queue.size()):
            on_progress(index, message)

    def _result(self, ref: ray.ObjectRef, actor: Any, index: int, what: str) -> Iterator[tuple[int, Any]]:
        pickled, notices = ray.get(ref)
        self._idle.append(actor)
        for notice in notices:
            self.warn(notice)
        result = pickle.loads(pickled)
        if isinstance(result, SparringError):
            raise result
        if isinstance(result, DriverOnly):
            say_kept_here(str(result), what)
        else:
            yield index, result

    def _recover(self, lost: Any, losses: int, error: RayError) -> None:
        """Idle actors may have been lost with the same node, and a task is not to be blamed for them."""
        self._ping(lost)
        while self._idle:
            self._ping(self._idle.pop())
        if losses >= _TRIES:
            raise SparringError(
                f"{losses} workers in a row died over the same work. Perhaps it takes more memory than they have, or "
                "crashes the process. Try fewer workers, a lower at_once, or no workers to see the cause."
            ) from error
        self.warn("A worker was lost. Its work in progress goes to another.")

    def _sendable_groups(self, specs: Sequence[EpisodeSpec], batch: dict[int, Payload]) -> list[list[int]]:
        """Indices of specs. A group stays whole: a game may score it as one, and a model shares its prefixes."""
        refused: dict[int, str] = {}
        for key, thing in {id(thing): thing for spec in specs for thing in (spec.game, *_policies(spec))}.items():
            try:
                self.serializer.share(thing, batch)
            except DriverOnly as reason:
                refused[key] = str(reason)
        groups: dict[Hashable, list[int]] = {}
        staying: set[Hashable] = set()
        for index, spec in enumerate(specs):
            groups.setdefault(group := (spec.group, spec.group_seed), []).append(index)
            if why := _why_driver_only(spec, refused):
                say_kept_here(why)
                staying.add(group)
        return [indices for group, indices in groups.items() if group not in staying]


def split(groups: Sequence[list[int]], workers: int, *, evenly: bool) -> Iterator[list[int]]:
    """One chunk for each worker; or ever smaller ones, so that all end together however long each episode takes."""
    start, number = 0, 0
    while left := len(groups) - start:
        size = ceil(left / (workers - number if evenly else 2 * workers))
        yield sorted(index for group in groups[start : start + size] for index in group)
        start, number = start + size, number + 1


def _why_driver_only(spec: EpisodeSpec, refused: Mapping[int, str]) -> str | None:
    if spec.traced or spec.pause:
        return "a search keeps its episodes open"
    if any(PolicyInfo(policy).ended for policy in _policies(spec)):
        return PERSON
    return next((refused[id(thing)] for thing in (spec.game, *_policies(spec)) if id(thing) in refused), None)


def _gains_from_batches(spec: EpisodeSpec) -> bool:
    """A model's rounding depends on its batch too, so its chunks must not depend on anything but their number."""
    models = any(info.weights or info.together > 1 for info in map(PolicyInfo, _policies(spec)))
    return models or GameInfo(spec.game).concurrency > 1


def _policies(spec: EpisodeSpec) -> list[Any]:
    return [policy for _, policy in spec.seats.values()]
