"""What episode-level estimators share: each trajectory's return, and the statistics of its group."""

from abc import abstractmethod
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from sparring.core.errors import SparringError
from sparring.credit import maths
from sparring.credit.chain import Chain
from sparring.credit.estimator import Formula, batches, pools
from sparring.credit.tokens import token_counts
from sparring.tables import Floats, Ints, Steps, first_rows, sum_by

Singleton = Literal["zero", "raw"]


class Groups:
    """The returns of each group: one agent's rollouts of one seed or task.

    Every array has one entry for each trajectory. A group of one has mean 0 and std 1, as in verl.
    """

    def __init__(self, steps: Steps) -> None:
        self.steps, self.trajectory = steps, steps.trajectories()
        self.first = first_rows(self.trajectory)
        self.group = pools(steps)[self.first]
        self.returns = self.total(steps["reward"])
        self.size = maths.count(self.group)
        self.alone = self.size == 1

    @cached_property
    def centred(self) -> Floats:
        return np.where(self.alone, self.returns, maths.centre(self.returns, self.group))

    @cached_property
    def std(self) -> Floats:
        return np.where(self.alone, 1.0, maths.deviation(self.centred, self.group))

    @property
    def batch(self) -> Ints:
        return batches(self.steps)[self.first]

    @property
    def lengths(self) -> Floats:
        """In tokens, or in rows where there are none."""
        return self.total(token_counts(self.steps))

    def z(self, eps: float) -> Floats:
        """The z-score of each return within its group."""
        return self.centred / (self.std + eps)

    def succeeded(self, above: float) -> NDArray[np.bool_]:
        return self.returns.round(9) > above  # rewards of 0.1, 0.2 and -0.3 are no success

    def total(self, rows: np.ndarray) -> Floats:
        return sum_by(self.trajectory, rows)

    def mean(self, values: np.ndarray, weights: np.ndarray | None = None) -> Floats:
        return maths.mean(values, self.group, weights)

    def first_named(self, column: str) -> Ints:
        """A number for the first value that each trajectory's rows have in that column. Those with none share 0."""
        order, names = Chain.of(self.steps).order, np.zeros(len(self.first), np.int64)
        named = order[self.steps.arrow[column].is_valid().to_numpy()[order]]
        trajectories, first = np.unique(self.trajectory[named], return_index=True)
        names[trajectories] = self.steps.ids(column)[named[first]] + 1
        return names

    def refuse_singletons(self, method: str) -> None:
        if self.alone.any():
            episode = self.steps["episode"][self.first[self.alone.argmax()]]
            raise SparringError(f"{method} needs groups of two or more, but episode {episode} is alone in its group.")

    def require_returns(self, method: str, low: float, high: float = np.inf) -> None:
        outside = (self.returns < low) | (self.returns > high)
        if outside.any():
            index = outside.argmax()
            allowed = f"of {low:g} or more" if high == np.inf else f"from {low:g} to {high:g}"
            episode = self.steps["episode"][self.first[index]]
            raise SparringError(f"{method} needs returns {allowed}, but episode {episode} has {self.returns[index]:g}.")


class EpisodeFormula(Formula):
    """An episode-level estimator: all rows of a trajectory get one advantage.

    A group of one gets 0, unless `singleton` is "raw".
    """

    grouped = True

    def advantages(self, steps: Steps) -> Floats:
        groups = Groups(steps)
        scores = self.scores(groups)
        if getattr(self, "singleton", "zero") == "zero":
            scores = np.where(groups.alone, 0.0, scores)
        return scores[groups.trajectory]

    @abstractmethod
    def scores(self, groups: Groups) -> Floats: ...
