"""The base class of reward transforms, and the wrapper that applies them to a source's batches."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.core.user_code import user_code
from sparring.learn.config import Config
from sparring.learn.schedule import Schedule
from sparring.learn.sources.base import Source, SourceWrapper
from sparring.tables import Steps


class RewardTransform(ABC):
    """Base class of what rewrites `reward` between the rollouts and the learner. A recipe names it in `transforms`.

    `@configurable` gives a subclass its settings. Logged returns and evaluation keep to the game's own rewards, which
    the stored steps have as `raw_reward`.

    Attributes:
        state: A dict of JSON data, empty at first, which checkpoints hold. Nothing else may carry over between batches.
        metrics: A dict of numbers, empty at each call. The run logs them under `transforms/`.
        update, updates: The number of the update that is under way, from 1, and how many the run has.
        needs_features: Rows get `features` even if no network is trained.
    """

    state: dict[str, Any]
    metrics: dict[str, Any]
    update: int = 1
    updates: int = 1
    needs_features: bool = False

    def __new__(cls, *args: Any, **settings: Any) -> Self:
        transform = super().__new__(cls)  # a dataclass's `__init__` would not call ours
        transform.state, transform.metrics = {}, {}
        return transform

    @abstractmethod
    def rewards(self, steps: Steps) -> ArrayLike:
        """The new reward of each row. The rows are the trained agents', in the order of play, without failed episodes.

        Those of a vector env have `features`, and no `observation`. With `segment`, an episode whose last row is
        neither `terminated` nor `truncated` goes on in the next batch.
        """

    def current(self, schedule: Schedule) -> float:
        """A schedule's value in the update that is under way."""
        return schedule(self.update, self.updates)


def build_transform(spec: Any) -> RewardTransform:
    transform = registry.build("transform", spec)
    if not isinstance(transform, RewardTransform):
        raise SparringError(f"{type(transform).__name__} must subclass sparring.learn.RewardTransform.")
    transform.state = {}  # a ready object may have served another run
    return transform


class Transformed(SourceWrapper):
    """Has each transform in turn rewrite the rewards of the `trained` policies. The returns stay the source's."""

    def __init__(
        self, source: Source, transforms: Sequence[RewardTransform], trained: Collection[str], config: Config
    ) -> None:
        super().__init__(source)
        self._transforms, self._trained, self._config = transforms, [*trained], config
        self._checked = False

    def next(self, update: int) -> Steps:
        steps, warm = self.source.next(update), self._config.warm_updates
        rows = np.isin(steps["policy"], self._trained) & ~steps.in_failed_episode()
        own, reward, metrics = steps.take(rows), steps["reward"].astype(float), dict(self.source.metrics)
        for number, transform in enumerate(self._transforms if rows.any() else (), 1):
            transform.metrics, transform.update, transform.updates = {}, update - warm, self._config.updates - warm
            reward[rows] = self._rewards(transform, own.with_columns({"reward": reward[rows]}))
            prefix = f"transforms/{number}/" if len(self._transforms) > 1 else "transforms/"
            metrics |= {prefix + name: float(value) for name, value in transform.metrics.items()}
        if not self._checked:
            self.state_dict()  # so that what no checkpoint can hold is refused now, and not hours later
        self.metrics, self._checked = metrics, True
        return steps.with_columns({"reward": reward, "raw_reward": steps["reward"]})

    def state_dict(self) -> dict[str, Any]:
        for transform in self._transforms:
            if not _is_json(transform.state):
                raise SparringError(
                    f"A checkpoint cannot hold {type(transform).__name__}.state. Keep only numbers, text, lists, and "
                    "dicts whose keys are text in it."
                )
        return super().state_dict() | {"transforms": [transform.state for transform in self._transforms]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict({key: value for key, value in state.items() if key != "transforms"})
        for transform, own in zip(self._transforms, state["transforms"], strict=True):
            transform.state = own

    def _rewards(self, transform: RewardTransform, steps: Steps) -> ArrayLike:
        name = type(transform).__name__
        with user_code(f"The transform {name}"):
            rewards = np.asarray(transform.rewards(steps))
        if rewards.shape != (len(steps),) or rewards.dtype.kind not in "biuf" or not np.isfinite(rewards).all():
            raise SparringError(f"{name}.rewards must return one finite number for each of the {len(steps)} rows.")
        return rewards


def _is_json(value: Any) -> bool:
    """Whether it comes back from a file as it is, which a tuple or a number as a key would not."""
    try:
        return bool(json.loads(json.dumps(value)) == value)
    except (TypeError, ValueError):
        return False
