"""A pool of Ray actors that play a batch's episodes, or run any other tasks, and survive the loss of a node."""

import gc
import logging
import os
import pickle
import sys
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from logging.handlers import BufferingHandler
from math import ceil
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError

from sparring.core.errors import SparringError, cause_of, extras_explained
from sparring.distributed import cluster
from sparring.distributed.files import MIRROR, Uploads
from sparring.distributed.payloads import Serializer
from sparring.games.base import GameInfo
from sparring.play.config import EpisodeSpec, policies_of
from sparring.play.executor import Play, Progress, T, say_kept_here
from sparring.policies.base import PolicyInfo
from sparring.policies.wrappers import ON_WORKER, PERSON, DriverOnly

Task = Callable[[Callable[..., None]], Any]  # gets a function to call as it progresses, which raises once cancelled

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

    def run(self, task: Task, uploads: Uploads | None) -> Any:
        """The pickle of the task's result or its error, and what it logged."""
        try:
            with extras_explained():
                if uploads:
                    MIRROR.sync(uploads)
                result = task(_stop_if_cancelled)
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


def _stop_if_cancelled(*progress: Any) -> None:
    if ray.get_runtime_context().is_canceled():
        raise _Cancelled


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
        self._serializer = Serializer(self.uploads)
        self._actors: list[Any] = []
        self._pings: dict[ray.ObjectRef, Any] = {}  # each actor has one, which it answers when it is free for a task
        self._warned: set[str] = set()
        self.push(self._close)

    def warn(self, notice: str) -> None:
        if notice not in self._warned:
            self._warned.add(notice)
            logging.getLogger("sparring").warning("%s", notice)

    def play(self, play: Play[T], specs: Sequence[EpisodeSpec], progress: Progress) -> dict[int, T]:
        if self.uploads:
            self.uploads.drop_deleted()
        self._serializer.batch.clear()
        groups = self._sendable_groups(specs)
        evenly = _gains_from_batches([specs[group[0]] for group in groups])
        chunks, calls = [], []
        for chunk in split(groups, self.count, evenly=evenly):
            try:
                calls.append(self._serializer.dump(partial(play, [specs[i] for i in chunk]), "what they start from"))
                chunks.append(chunk)
            except DriverOnly as reason:
                say_kept_here(str(reason))
        results: dict[int, T] = {}
        for index, result in self.map_unordered(len(calls), lambda index: self._serializer.task(calls[index])):
            results |= zip(chunks[index], result, strict=True)
            progress(len(result))
        return results

    def map_unordered(
        self, count: int, task: Callable[[int], Task], what: str = "episodes", poll: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[int, Any]]:
        """Yield each task's index with its result, exactly once. Those that only the driver can do are left out.

        `task(index)` is asked anew for each try, so lost work need not start from the beginning. `poll` is called
        while they run, and before each result.

        Ray's `ActorPool` and `max_task_retries` would leave a task with an actor that has no node to start on, for
        ever. So an actor gets a task only once it has answered a ping, and a lost task goes to the next that does.
        """
        if count:
            self.start()
        waiting, losses = deque(range(count)), Counter[int]()
        running: dict[ray.ObjectRef, int] = {}
        last_busy = time.monotonic()
        try:
            while waiting or running:
                awaited = [*self._pings, *running] if waiting else [*running]
                done, _ = ray.wait(awaited, timeout=_POLL)  # briefly, so that signals and progress are seen to
                if running:
                    last_busy = time.monotonic()
                poll()
                if not done:
                    if time.monotonic() - last_busy > _PATIENCE:
                        self.warn(_NO_ROOM.format(**self._resources))
                elif done[0] in self._pings:
                    _check_version(done[0])
                    index = waiting.popleft()
                    running[self._submit(done[0], task(index))] = index
                else:
                    index = running.pop(done[0])
                    try:
                        yield from self._result(done[0], index, what)
                    except RayError as error:
                        losses[index] += 1
                        waiting.appendleft(index)
                        self._recover(losses[index], error)
        finally:
            for ref in running:
                ray.cancel(ref)

    def start(self) -> None:
        if self._actors:
            return
        if not self.uploads:
            self.enter_context(cluster.started(self.count))
        self._resources = cluster.resources_per_worker(cluster.live_nodes(), self.count)
        remote = ray.remote(max_restarts=-1, scheduling_strategy="SPREAD", **self._resources)(Worker)
        self._actors = [remote.remote(Path.cwd(), sys.path, shared_disk=not self.uploads) for _ in range(self.count)]
        self.callback(self._stop)
        self._pings = {_ping(actor): actor for actor in self._actors}

    def _stop(self) -> None:
        closing = [actor.close.remote() for actor in self._actors]
        ray.wait(closing, num_returns=len(closing), timeout=_GRACE)
        for actor in self._actors:
            ray.kill(actor)

    def _close(self, error: Any, *_: Any) -> None:
        if not (error or self._actors or self._warned):
            self.warn("No worker was started, as there were no episodes to spread.")

    def _submit(self, ping: ray.ObjectRef, task: Task) -> ray.ObjectRef:
        """Give the task to the actor that has answered. It takes calls in order, so the next ping waits for that."""
        actor = self._pings.pop(ping)
        ref = actor.run.remote(task, self.uploads)
        self._pings[_ping(actor)] = actor
        return ref

    def _result(self, ref: ray.ObjectRef, index: int, what: str) -> Iterator[tuple[int, Any]]:
        pickled, notices = ray.get(ref)
        for notice in notices:
            self.warn(notice)
        result = pickle.loads(pickled)
        if isinstance(result, SparringError):
            raise result
        if isinstance(result, DriverOnly):
            say_kept_here(str(result), what)
        else:
            yield index, result

    def _recover(self, losses: int, error: RayError) -> None:
        """Idle actors may have been lost with the same node, and a task is not to be blamed for them."""
        self._pings = {_ping(actor): actor for actor in self._actors}
        if losses >= _TRIES:
            raise SparringError(
                f"{losses} workers in a row died over the same work. Perhaps it takes more memory than they have, or "
                "crashes the process. Try fewer workers, a lower at_once, or no workers to see the cause."
            ) from error
        self.warn("A worker was lost. Its work in progress goes to another.")

    def _sendable_groups(self, specs: Sequence[EpisodeSpec]) -> list[list[int]]:
        """Indices of specs. A group stays whole: a game may score it as one, and a model shares its prefixes."""
        games, policies = {id(spec.game): spec.game for spec in specs}.values(), policies_of(specs)
        refused = {id(policy): PERSON for policy in policies if PolicyInfo(policy).ended}
        for thing in (*games, *policies):
            try:
                self._serializer.share(thing)
            except DriverOnly as reason:
                refused.setdefault(id(thing), str(reason))
        groups: dict[Hashable, list[int]] = {}
        staying: set[Hashable] = set()
        for index, spec in enumerate(specs):
            group = spec.group, spec.group_seed
            groups.setdefault(group, []).append(index)
            reasons = [refused[id(x)] for x in (spec.game, *map(spec.policy_of, spec.policies)) if id(x) in refused]
            if spec.traced or spec.pause or reasons:
                say_kept_here(reasons[0] if reasons else "a search keeps its episodes open")
                staying.add(group)
        return [indices for group, indices in groups.items() if group not in staying]


def split(groups: Sequence[list[int]], workers: int, *, evenly: bool) -> Iterator[list[int]]:
    """One chunk for each worker; or ever smaller ones, so that all end together however long each episode takes."""
    start, number = 0, 0
    while left := len(groups) - start:
        size = ceil(left / (workers - number if evenly else 2 * workers))
        yield sorted(index for group in groups[start : start + size] for index in group)
        start, number = start + size, number + 1


def _gains_from_batches(specs: Sequence[EpisodeSpec]) -> bool:
    """A model's rounding depends on its batch too, so its chunks must not depend on anything but their number."""
    models = any(info.weights or info.together > 1 for info in map(PolicyInfo, policies_of(specs)))
    return models or any(GameInfo(spec.game).concurrency > 1 for spec in specs)


def _ping(actor: Any) -> ray.ObjectRef:
    return actor.version.options(max_task_retries=-1).remote()


def _check_version(ping: ray.ObjectRef) -> None:
    try:
        theirs = ray.get(ping)
    except RayError as error:
        raise SparringError(
            "A worker cannot start. Each node needs the same Python, Ray and Sparring as this one. "
            f"Ray says: {str(error).strip().splitlines()[-1]}"
        ) from error
    if theirs != _VERSION:
        raise SparringError(
            f"A node of the cluster has Sparring {theirs}, and this is {_VERSION}. Install the same version on all."
        )
