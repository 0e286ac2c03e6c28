from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeFloat

from sparring.credit import maths
from sparring.credit.estimator import Formula, pools, with_settings
from sparring.credit.groups import Groups
from sparring.tables import Floats, Steps, combine


@with_settings
class StraTA(Formula):
    """Two-level GRPO, for an agent that writes a strategy and then plays several rollouts with it.

    An action gets GRPO's advantage among the episodes with the same `strategy`, minus `penalty` if its row is marked
    `off_strategy`. A strategy scores the mean return of its best episodes, a share `top` of them. GRPO's advantage
    among those scores is `strategy_advantage`, and goes to the rows that are marked `writes_strategy`. Only you can
    give these three columns; the two marks may be left out.

    Paper: arXiv:2605.06642.
    Follows: a summary of the paper; the numbers and the normalisation are our own.
    """

    needs = ("strategy",)
    grouped = True
    top: Annotated[float, Field(gt=0, le=1)] = 0.5
    penalty: NonNegativeFloat = 0.1

    def advantages(self, steps: Steps) -> dict[str, Floats]:
        groups, writes = Groups(steps), steps.flag("writes_strategy")
        plays = groups.total(~writes) > 0  # a strategy's row may be an episode of its own
        row_strategy = pools(steps, "strategy")
        pool = combine(row_strategy[groups.first], plays.astype(np.int64))
        best = maths.rank(-groups.returns, pool) < np.ceil(self.top * maths.count(pool) - 1e-9)
        leader = plays & (maths.rank(groups.returns, pool) == 0)  # one episode stands for each strategy
        scores = maths.standardise(maths.mean(groups.returns, pool, best * 1.0)[leader], groups.group[leader])
        strategy = np.bincount(row_strategy[groups.first][leader], scores, row_strategy.max() + 1)[row_strategy]
        penalty = self.penalty * steps.flag("off_strategy")
        action = maths.standardise(groups.returns, pool)[groups.trajectory] - penalty
        return {"advantage": np.where(writes, strategy, action), "strategy_advantage": strategy}
