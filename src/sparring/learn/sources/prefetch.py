"""Asynchronous rollouts: a wrapper that plays the next batches on another thread, while the trainer learns."""

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow.compute as pc

from sparring.core.errors import SparringError
from sparring.core.event_loops import result_of
from sparring.core.user_code import refuse_changed_directory
from sparring.games.base import GameInfo
from sparring.learn.sources.base import Metrics, SourceWrapper, TrainedPolicy
from sparring.learn.sources.providers import needs_rollouts
from sparring.learn.sources.rollouts import RolloutBatch, RolloutPlan, RolloutSource
from sparring.play.background import RolloutThread
from sparring.play.config import EpisodeSpec, policies_of
from sparring.policies.base import Policy, forget
from sparring.tables import Steps


class Prefetch(SourceWrapper):
    """Plays batches ahead of the trainer, and throttles them so that no row is more than `max_staleness` versions old.

    Batch n starts only once the sampler has version n - 1 - max_staleness. Nothing is dropped, which would favour
    short episodes.

    Only `play` runs on the rollout thread, with a replica in place of each trained policy. The training thread plans
    each batch, and observes it when its turn comes. So a checkpoint holds nothing of the batches that lie ahead, and a
    resume plays them again.
    """

    source: RolloutSource

    def __init__(self, source: RolloutSource, trained: Sequence[TrainedPolicy], max_staleness: int) -> None:
        super().__init__(source)
        self._trained, self._max_staleness = trained, max_staleness
        self._ahead: deque[Future[RolloutBatch]] = deque()
        self._thread: RolloutThread | None = None
        self._waited = 0.0  # seconds, by the trainer since it last got a batch
        self._idle_since = 0.0  # of the rollout thread

    @contextmanager
    def running(self, last: int) -> Iterator[None]:
        self._last = last
        with ExitStack() as self._while_running:
            try:
                yield
            finally:
                if self._thread:
                    self._thread.close()
                self._thread = None
                self._ahead.clear()

    @contextmanager
    def paused(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._thread:
                with self._waiting():
                    stack.enter_context(self._thread.paused())
            yield

    def next(self, update: int) -> Steps:
        self._admit(update)
        with self._waiting():
            batch = result_of(self._ahead.popleft())
        batch = self.source.observe(batch)
        staleness = self._staleness(batch)
        with self.paused() if any(map(needs_rollouts, self._trained)) else nullcontext():
            steps = self.source.to_steps(batch)
        self.metrics, self._waited = {**batch.metrics, **staleness, "trainer_idle": self._waited}, 0.0
        return steps

    def _admit(self, update: int) -> None:
        """Queue each batch from this update's on that the sampler's weights are new enough for."""
        self._thread = self._thread or self._start()
        version = min(trained.weights.version for trained in self._trained)
        for later in range(update + len(self._ahead), min(version + 1 + self._max_staleness, self._last) + 1):
            plan = self.source.plan(later, self.source.games)
            self._ahead.append(self._thread.submit(partial(self._play, plan)))

    def _start(self) -> RolloutThread:
        """Not before a batch is asked for: only the first rank asks, and only once a warm start is over."""
        if any(trained.weights.replica.in_process for trained in self._trained):
            self._while_running.enter_context(_half_of_the_threads())
        if any(GameInfo(game).outside_agent for game in self.source.games):
            from sparring.play.agent_process import programs_end_with_us  # needs the server's libraries

            self._while_running.enter_context(programs_end_with_us())  # which only the main thread can see to
        self._idle_since = time.monotonic()
        return RolloutThread()

    def _play(self, plan: RolloutPlan) -> RolloutBatch:
        """On the rollout thread. The episodes come back with the trained policies, for the providers to play on."""
        idle = time.monotonic() - self._idle_since
        pairs = [(trained.policy, trained.weights.replica) for trained in self._trained]
        specs = _substituted(plan.specs, {id(policy): replica for policy, replica in pairs})
        for _, replica in pairs:
            replica.refresh()
        for policy in policies_of(specs):
            forget(policy)
        batch = self.source.play(replace(plan, specs=specs))
        refuse_changed_directory()
        played = [episode.spec for episode in batch.episodes]
        restored = _substituted(played, {id(replica): policy for policy, replica in pairs})
        for episode, spec in zip(batch.episodes, restored, strict=True):
            episode.spec = spec
        self._idle_since = time.monotonic()
        return replace(batch, plan=plan, metrics={**batch.metrics, "sampler_idle": idle})

    def _staleness(self, batch: RolloutBatch) -> Metrics:
        steps, newest = batch.steps, batch.plan.update - 1
        if "policy_version" not in steps:
            return {}
        own = steps.take(np.isin(steps["policy"], [trained.name for trained in self._trained]))
        ages = newest - pc.drop_null(own.arrow["policy_version"]).to_numpy()
        if wrong := [age for age in np.unique(ages) if not 0 <= age <= self._max_staleness]:
            raise SparringError(
                f"The sampler gave version {newest - wrong[0]} for update {newest + 1}, under max_staleness = "
                f"{self._max_staleness}. After `set_weights`, it must use those weights and give their version."
            )
        return {"staleness": float(ages.mean()), "staleness_max": int(ages.max())} if len(ages) else {}

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._waited += time.monotonic() - started


def _substituted(specs: Sequence[EpisodeSpec], by_id: Mapping[int, Policy]) -> list[EpisodeSpec]:
    """The specs with other policies in place of those that have these ids."""
    mappings = {
        key: {agent: (label, by_id.get(id(policy), policy)) for agent, (label, policy) in mapping.items()}
        for key, mapping in {id(spec.policies): spec.policies for spec in specs}.items()
    }
    return [spec._replace(policies=mappings[id(spec.policies)]) for spec in specs]


@contextmanager
def _half_of_the_threads() -> Iterator[None]:
    """For each of two models that run at once. With more threads than cores, torch's spin waiting for each other."""
    import torch

    usual = torch.get_num_threads()
    torch.set_num_threads(max(usual // 2, 1))  # a thread that starts after this has as many
    try:
        yield
    finally:
        torch.set_num_threads(usual)
