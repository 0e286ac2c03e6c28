"""The `Source` interface, from which the trainer gets each update's batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparring.distributed.ranks import on_first_rank
from sparring.distributed.sharding import gathered
from sparring.learn.weights import WeightVersions
from sparring.play.episode import Episode
from sparring.policies.base import Trainable
from sparring.policies.tabular import Strategy
from sparring.tables import Steps

Metrics = Mapping[str, float]


class Source(ABC):
    """Gives the steps that each update learns from.

    Attributes:
        metrics: About the batch that `next` returned last, such as its mean returns.
    """

    metrics: Mapping[str, float] = {}

    @abstractmethod
    def next(self, update: int) -> Steps:
        """The batch for this update. The first update is 1."""

    def running(self, last: int) -> AbstractContextManager[None]:
        """Spans the calls of `next`, which go no further than the update `last`. Inside, it may play ahead."""
        return nullcontext()

    def paused(self) -> AbstractContextManager[None]:
        """Inside, it plays nothing, so that others may use the run's games and frozen policies."""
        return nullcontext()

    def average(self) -> Strategy | None:
        """The average of the policies that have played, if it keeps one. `RUN@average` plays that."""
        return None

    def stage(self) -> range | None:
        """If the run goes by stages, the updates that the next batch's is to have, counted after any warm start."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """What it carries from one batch to the next. Each value is JSON data, or `Steps` for a Parquet file."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Go on from there."""


class SourceWrapper(Source):
    """A source that changes the batches of another.

    Wrappers share one state. One that has any adds a key of its own to `super().state_dict()`, and in
    `load_state_dict` passes the whole state on.
    """

    def __init__(self, source: Source) -> None:
        self.source = source

    def running(self, last: int) -> AbstractContextManager[None]:
        return self.source.running(last)

    def paused(self) -> AbstractContextManager[None]:
        return self.source.paused()

    def average(self) -> Strategy | None:
        return self.source.average()

    def stage(self) -> range | None:
        return self.source.stage()

    def state_dict(self) -> dict[str, Any]:
        return self.source.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.source.load_state_dict(state)


@dataclass(frozen=True)
class TrainedPolicy:
    """All that a source knows of a role in training. The learner is not part of it.

    Attributes:
        name: The `policy` column of its rows.
        needs: The columns that its rows must have.
        settings: An object whose attributes are those columns' settings, such as `rollouts` or `layer`.
        teacher: From its rows, and the episode and turn of each, the columns that the teacher gives.
    """

    name: str
    policy: Trainable
    weights: WeightVersions
    needs: Collection[str] = ()
    settings: Any = None
    teacher: Callable[[Steps, Sequence[tuple[Episode, int]]], Mapping[str, Any]] | None = None


class Versioned(SourceWrapper):
    """Samples with the sampler's weights, and labels the rows with `update` and `policy_version`.

    Under a launcher only the first rank plays, so no tool runs and no API is paid twice. All ranks get its batch.
    """

    def __init__(self, source: Source, trained: Sequence[TrainedPolicy]) -> None:
        super().__init__(source)
        self._trained = trained

    def next(self, update: int) -> Steps:
        with gathered(*(trained.policy for trained in self._trained)):
            steps, self.metrics = self._sample(update)
        return steps.with_columns({"update": np.full(len(steps), update), "policy_version": self._versions(steps)})

    @on_first_rank
    def _sample(self, update: int) -> tuple[Steps, Metrics]:
        with ExitStack() as stack:
            for trained in self._trained:
                stack.enter_context(trained.weights.sampling())
            return self.source.next(update), self.source.metrics

    def _versions(self, steps: Steps) -> pa.ChunkedArray:
        """Null for the rows of other policies. An inference server reports its own version, which stands."""
        names = pa.array([trained.name for trained in self._trained])
        versions = pa.array([trained.weights.version for trained in self._trained], pa.int64())
        ours = pc.take(versions, pc.index_in(steps.arrow["policy"], names))
        return pc.coalesce(steps.arrow["policy_version"], ours) if "policy_version" in steps else ours
