"""A bounded store of past episodes, kept as the rows that they were sampled as."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparring.play.tabulation import NO_STEPS
from sparring.tables import Steps


class EpisodeStore:
    """The latest `capacity` episodes, with their token ids, log-probabilities and `policy_version`.

    It is one table, so a checkpoint writes it as one Parquet file, in which a conversation stands once.

    Args:
        key: Its key in the state of a source.

    Attributes:
        steps: Its rows, oldest first. No two of its episodes have one number.
    """

    def __init__(self, capacity: int, key: str) -> None:
        self._capacity, self._key = capacity, key
        self.steps = Steps(NO_STEPS)

    def __len__(self) -> int:
        return episode_count(self.steps)

    def add(self, steps: Steps) -> None:
        if len(steps):
            self.steps = Steps.joined([self.steps, numbered_after(steps, self.steps)]) if len(self.steps) else steps

    def trim(self, wanted: NDArray[np.bool_] | None = None) -> None:
        """Keep only the `wanted` rows, and of those only the latest `capacity` episodes."""
        steps = self.steps if wanted is None else self.steps.take(wanted)
        self.steps = steps.take(steps.ids("episode") >= episode_count(steps) - self._capacity)

    def state_dict(self) -> dict[str, Any]:
        return {self._key: self.steps} if len(self.steps) else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps = state.get(self._key, self.steps)


def episode_count(steps: Steps) -> int:
    return int(steps.ids("episode").max(initial=-1)) + 1


def numbered_after(steps: Steps, others: Steps) -> Steps:
    """The steps, with their episodes numbered on from the last of `others`."""
    return steps.with_columns({"episode": steps.ids("episode") + others["episode"].max(initial=-1) + 1})


def with_replayed(fresh: Steps, stored: Steps) -> Steps:
    """One batch of both, in which the column `replayed` tells them apart."""
    parts = [fresh, numbered_after(stored, fresh)] if len(stored) else [fresh]
    return Steps.joined(parts).with_columns({"replayed": np.arange(len(fresh) + len(stored)) >= len(fresh)})
