"""From a trainer's token sequences to a step table, and from its advantages back to tokens."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from sparring.core.errors import SparringError
from sparring.credit.estimator import Estimator, estimate, needs_of
from sparring.tables import Steps
from sparring.tables.table import Floats


def find_turns(mask: ArrayLike) -> list[slice]:
    """The runs of model tokens in a mask that is 0 on the environment's tokens and on padding."""
    edges = np.flatnonzero(np.diff(np.asarray(mask, bool), prepend=False, append=False))
    return [slice(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]


@dataclass(frozen=True)
class TokenEpisode:
    """One token sequence, with a row of the step table for each of its turns."""

    group: Any
    turns: list[slice]
    rows: list[dict[str, Any]]

    @property
    def missing(self) -> bool:
        """Whether it is missing data: the model never acted, or a reward is not known."""
        return not self.rows or any(row.get("failed") or math.isnan(row["reward"]) for row in self.rows)


def token_advantages(estimator: Estimator, episodes: Sequence[TokenEpisode], remedy: str) -> list[Floats]:
    """For each episode, an advantage per position up to the end of its last turn. Other tokens get 0.

    Missing episodes get 0 and never reach the estimator. `remedy` says how to get a column that it lacks.
    """
    advantages = [np.zeros(episode.turns[-1].stop if episode.turns else 0) for episode in episodes]
    usable = {index: episode for index, episode in enumerate(episodes) if not episode.missing}
    if not usable:
        return advantages
    steps = Steps([row for index, episode in usable.items() for row in _keyed_rows(index, episode)])
    name = type(estimator).__name__
    absent = [column for column in needs_of(estimator) if column not in steps]
    if absent:
        raise SparringError(f"The estimator {name} needs {', '.join(map(repr, absent))}. {remedy}")
    places = [advantages[index][turn] for index, episode in usable.items() for turn in episode.turns]  # views
    if "tokens" not in steps:  # the ids are not known, but some estimators weigh by their number
        offsets = np.cumsum([0, *map(len, places)])
        steps = steps.with_columns({"tokens": pa.LargeListArray.from_arrays(offsets, pa.nulls(offsets[-1]))})
    steps = estimate(estimator, steps)
    values = steps["token_advantages" if "token_advantages" in steps else "advantage"]
    kept = steps["token_mask"] if "token_mask" in steps else np.ones(len(steps))
    for place, value, keep in zip(places, values, kept, strict=True):
        if value is None or np.shape(value) not in ((), place.shape) or not np.isfinite(value).all():
            raise SparringError(f"The 'token_advantages' of {name} must have a finite number for each token.")
        place[:] = value * keep
    return advantages


def pad_advantages(advantages: Sequence[Floats], width: int) -> np.ndarray:
    """The advantages as one float32 array, [episodes, width]."""
    block = np.zeros((len(advantages), width), np.float32)
    for row, values in zip(block, advantages, strict=True):
        row[: len(values)] = values
    return block


def _keyed_rows(index: int, episode: TokenEpisode) -> Iterator[dict[str, Any]]:
    for turn, row in enumerate(episode.rows):
        if math.isinf(row["reward"]):
            raise SparringError(f"Sequence {index + 1} of the batch has the reward {row['reward']}; it must be finite.")
        yield row | {"group": episode.group, "episode": index, "turn": turn}
