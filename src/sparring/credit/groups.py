"""What episode-level estimators share: each trajectory's return, beside the same seat's other tries at the deal."""

from abc import abstractmethod
from functools import cached_property
from typing import Literal

import numpy as np

from sparring.core.errors import SparringError
from sparring.credit import maths
from sparring.credit.estimator import Formula, batches, pools
from sparring.credit.tokens import token_counts
from sparring.tables import Steps
from sparring.tables.table import Floats, Ints, first_rows, sum_by

Singleton = Literal["zero", "raw"]


class Cohorts:
    """Every array has one entry for each trajectory. A cohort of one has mean 0 and std 1, as in verl."""

    def __init__(self, steps: Steps) -> None:
        self.steps, self.trajectory = steps, steps.trajectories()
        self.first = first_rows(self.trajectory)
        self.cohort = pools(steps)[self.first]
        self.returns = self.total(steps["reward"])
        self.size = maths.count(self.cohort)
        self.alone = self.size == 1

    @cached_property
    def centred(self) -> Floats:
        return np.where(self.alone, self.returns, maths.centre(self.returns, self.cohort))

    @cached_property
    def std(self) -> Floats:
        return np.where(self.alone, 1.0, maths.deviation(self.centred, self.cohort))

    @property
    def batch(self) -> Ints:
        return batches(self.steps)[self.first]

    @property
    def lengths(self) -> Floats:
        """In tokens, or in rows where there are none."""
        return self.total(token_counts(self.steps))

    def z(self, eps: float) -> Floats:
        return self.centred / (self.std + eps)

    def total(self, rows: np.ndarray) -> Floats:
        return sum_by(self.trajectory, rows)

    def mean(self, values: np.ndarray, weights: np.ndarray | None = None) -> Floats:
        return maths.mean(values, self.cohort, weights)

    def require_company(self, method: str) -> None:
        for row in self.first[self.alone]:
            raise SparringError(
                f"{method} needs groups of two or more, but episode {self.steps['episode'][row]} is alone in its group."
            )

    def require_returns(self, method: str, low: float, high: float = np.inf) -> None:
        for index in np.flatnonzero((self.returns < low) | (self.returns > high)):
            allowed = f"of {low:g} or more" if high == np.inf else f"from {low:g} to {high:g}"
            episode = self.steps["episode"][self.first[index]]
            raise SparringError(f"{method} needs returns {allowed}, but episode {episode} has {self.returns[index]:g}.")


class EpisodeFormula(Formula):
    """Gives all rows of a trajectory one score. A cohort of one gets 0, unless `singleton` is "raw"."""

    grouped = True

    def advantages(self, steps: Steps) -> Floats:
        cohorts = Cohorts(steps)
        scores = self.scores(cohorts)
        if getattr(self, "singleton", "zero") == "zero":
            scores = np.where(cohorts.alone, 0.0, scores)
        return scores[cohorts.trajectory]

    @abstractmethod
    def scores(self, cohorts: Cohorts) -> Floats: ...
