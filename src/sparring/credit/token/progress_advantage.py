from collections.abc import Collection
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveFloat

from sparring.credit import maths
from sparring.credit.chain import Chain
from sparring.credit.estimator import ORDER, SHIFT, Formula, with_settings
from sparring.credit.tokens import Tokens
from sparring.tables import Floats, Ints, Steps, sum_by

Summary = Literal["sum", "mean", "last", "min", "max"]


@with_settings
class ProgressAdvantage(Formula):
    """Implicit process reward: the log-probability ratio of the policy to the reference, which needs no reward.

        A_t = beta * (aggregate(the policy's token log-probabilities) - aggregate(the reference's))

    `progress_score` sums up an episode's A as `score` says. The method is for judging a trained policy: while the
    policy is its own reference, as at the start of a run, every A is 0.

    Paper: arXiv:2606.26080.
    Follows: the authors' code, which we read but did not run.
    """

    claims = (ORDER, SHIFT)
    beta: PositiveFloat = 1.0
    aggregate: Summary = "sum"
    score: Summary | Literal["lowest-tenth"] = "sum"

    @property
    def needs(self) -> Collection[str]:
        return ("logprob", "ref_logprob") if self.aggregate == "sum" else ("token_logprobs", "ref_token_logprobs")

    def advantages(self, steps: Steps) -> dict[str, Floats]:
        own, reference = (self._per_row(steps, column) for column in self.needs)
        advantage, chain = self.beta * (own - reference), Chain.of(steps)
        if self.score == "lowest-tenth":
            low = maths.rank(advantage, chain.trajectory) < np.ceil(maths.count(chain.trajectory) / 10)
            score = maths.mean(advantage, chain.trajectory, low * 1.0)
        else:
            score = _summarise(self.score, advantage, chain.trajectory, chain.last)
        return {"advantage": advantage, "progress_score": score}

    def _per_row(self, steps: Steps, column: str) -> Floats:
        if self.aggregate == "sum":
            return steps[column].astype(np.float64)
        tokens = Tokens(steps, column)
        last = np.diff(tokens.row, append=-1) != 0
        return sum_by(tokens.row, last * _summarise(self.aggregate, tokens[column], tokens.row, last), len(steps))


def _summarise(how: Summary, values: Floats, pool: Ints, last: NDArray[np.bool_]) -> Floats:
    if how in ("min", "max"):
        return maths.highest(values, pool) if how == "max" else -maths.highest(-values, pool)
    return maths.mean(values, pool) if how == "mean" else maths.total(values * (last | (how == "sum")), pool)
