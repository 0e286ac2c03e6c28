"""The estimator interface, and what all of ours do round their formula."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from sparring.errors import SparringError
from sparring.tables import Steps
from sparring.tables.table import Floats

Fraction = Annotated[float, Field(ge=0, le=1)]


class Estimator(Protocol):
    """Turns rewards into advantages. One that keeps state also has `state_dict` and `load_state_dict`."""

    @property
    def needs(self) -> Collection[str]:
        """The columns that it reads, beyond the defaults."""

    def __call__(self, steps: Steps) -> Mapping[str, NDArray[Any]]:
        """New columns in row order: `advantage`, and any others."""


class Formula(ABC):
    """An estimator whose formula never sees a failed episode. Such episodes are missing data and get 0."""

    needs: ClassVar[Collection[str]] = ()

    def __call__(self, steps: Steps) -> dict[str, Floats]:
        steps.require(*self.needs)
        episode = steps.ids("group", "episode")
        sound = np.bincount(episode, steps.flag("failed"))[episode] == 0
        advantage = np.zeros(len(steps))
        if sound.any():
            advantage[sound] = self.advantages(steps.take(sound))
        return {"advantage": advantage}

    @abstractmethod
    def advantages(self, steps: Steps) -> Floats: ...


def estimate(estimator: Estimator, steps: Steps) -> Steps:
    """`steps` with the columns of any estimator, a user's own included, once they are checked."""
    steps.require(*getattr(estimator, "needs", ()))
    columns = estimator(steps)
    advantage = np.asarray(columns.get("advantage", ()) if isinstance(columns, Mapping) else (), float)
    if advantage.shape != (len(steps),) or not np.isfinite(advantage).all():
        raise SparringError(
            f"{type(estimator).__name__} must return a dict whose 'advantage' has a finite number for each row."
        )
    return steps.with_columns({**columns, "advantage": advantage})


def groups_without_signal(steps: Steps) -> int:
    """How many groups have an advantage of 0 on every row."""
    return int((np.bincount(steps.ids("group"), steps["advantage"] != 0) == 0).sum())
