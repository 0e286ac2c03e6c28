"""The mean score as a rating."""

import numpy as np
from pydantic.dataclasses import dataclass
from scipy import sparse

from sparring.core.errors import SparringError
from sparring.core.registry import STRICT
from sparring.rate.data import Evidence, TaskScores, highest
from sparring.rate.fit import Uncertainty
from sparring.rate.methods.base import Ratings
from sparring.stats import student, wilson
from sparring.tables.table import Floats


@dataclass(frozen=True, kw_only=True, config=STRICT)
class Mean:
    """The mean score over tasks, the mean return, the share of points in matches, or the mean of a row of payoffs.

    The 95% confidence interval is Wilson's for wins, draws and losses, and otherwise Student's over the tasks.

    Paper: none.
    Follows: the textbook method.

    Attributes:
        normalize: First scale each task to [0, 1] over the agents, so that no task's units swamp the others.
    """

    normalize: bool = False

    def __call__(self, evidence: Evidence) -> Ratings:
        if evidence.kind == "votes":
            raise SparringError("Votes have no scores to average. Use borda, which counts places.")
        scores, size = evidence.scores, len(evidence.names)
        values = _scaled(scores) if self.normalize else scores.score
        count = np.bincount(scores.agent, minlength=size)
        means = np.bincount(scores.agent, values, size) / np.maximum(count, 1)
        unit = "the mean scaled score" if self.normalize else "the mean score"
        if evidence.kind == "payoffs":
            return Ratings(means, "the mean payoff")

        def uncertainty() -> Uncertainty:
            residuals = (values - means[scores.agent]) / np.sqrt(np.maximum(count * (count - 1), 1))[scores.agent]
            by_task = sparse.csr_array((residuals, (scores.task, scores.agent)), (scores.task.max() + 1, size))
            covariance = (by_task.T @ by_task).toarray()
            return Uncertainty(lambda a, b: covariance[a, b], count - 1.0, 0.95)

        uneven = evidence.kind == "matches" or count.min() < len(np.unique(scores.task))
        note = "A mean takes no account of who met which tasks or opponents. bradley-terry does."
        bounds = _bounds(scores, values, count)
        return Ratings(means, unit, uncertainty=uncertainty, bounds=bounds, notes=[note] if uneven else [])


def _scaled(scores: TaskScores) -> Floats:
    low, high = -highest(scores.task, -scores.score), highest(scores.task, scores.score)
    return (scores.score - low) / np.where(high > low, high - low, 1)


def _bounds(scores: TaskScores, values: Floats, count: np.ndarray) -> tuple[Floats, Floats]:
    rates = np.isin(values, (0, 0.5, 1)).all()
    own = (x.tolist() for x in np.split(values[np.argsort(scores.agent, kind="stable")], np.cumsum(count)[:-1]))
    figures = [wilson(x or [0], 1) if rates else student(x or [0]) for x in own]
    return np.array([x.low for x in figures], float), np.array([x.high for x in figures], float)
