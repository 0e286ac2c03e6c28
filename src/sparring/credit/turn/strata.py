from collections.abc import Collection, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeFloat

from sparring.credit import maths
from sparring.credit.chain import Chain
from sparring.credit.estimator import Formula, pools, with_settings
from sparring.credit.forks import Fork, Move, episode_name, own_tokens
from sparring.credit.groups import Groups
from sparring.credit.markers import TOKEN_MARKERS, marked
from sparring.credit.tokens import Tokens
from sparring.tables import Ints, Steps, combine, sum_by


@with_settings
class StraTA(Formula):
    """Two-level GRPO, for an agent that writes a strategy and then plays several rollouts with it.

    An action gets GRPO's advantage among the episodes with the same `strategy`, minus `penalty` if its row is marked
    `off_strategy`. A strategy scores the mean return of its best episodes, a share `top` of them. GRPO's advantage
    among those scores is `strategy_advantage`. It goes to the rows that are marked `writes_strategy`, and to the
    block of the marker `strategy`, where it first matches. An episode's strategy is the first that its rows name.

    Paper: arXiv:2605.06642.
    Follows: a summary of the paper; the numbers and the normalisation are our own. Strategies are sampled, and not
    picked for their diversity.

    Attributes:
        rollouts: Needs no `strategy`: an agent's first decision writes it, and training plays on from there so many
            times. Use it where no two strategies are equal, as in free text.
    """

    grouped = True
    top: Annotated[float, Field(gt=0, le=1)] = 0.5
    penalty: NonNegativeFloat = 0.1
    rollouts: Annotated[int, Field(ge=2)] | None = None

    @property
    def needs(self) -> Collection[str]:
        return ("parent_episode", "parent_turn") if self.rollouts else ("strategy",)

    def forks(self, moves: Sequence[Move]) -> list[Fork]:
        """Once each agent that is trained has made its first decision."""
        firsts = {move.agent: turn for turn, move in reversed(list(enumerate(moves))) if move.tokens}
        turn = max(firsts.values(), default=len(moves)) + 1
        return [Fork(turn, 0, self.rollouts)] if self.rollouts and turn < len(moves) else []

    def advantages(self, steps: Steps) -> dict[str, Any]:
        groups = Groups(steps)
        writes = Chain.of(steps).index == 0 if self.rollouts else steps.flag("writes_strategy")
        plays = (groups.total(~writes) > 0) | bool(self.rollouts)  # else a strategy's row may be an episode of its own
        kind = combine(pools(steps)[groups.first], self._strategies(groups))
        pool = combine(kind, plays.astype(np.int64))
        best = maths.rank(-groups.returns, pool) < np.ceil(self.top * maths.count(pool) - 1e-9)
        leader = plays & (maths.rank(groups.returns, pool) == 0)  # one episode stands for each strategy
        scores = maths.standardise(maths.mean(groups.returns, pool, best * 1.0)[leader], groups.group[leader])
        strategy = sum_by(kind[leader], scores, kind.max() + 1)[kind][groups.trajectory]
        action = maths.standardise(groups.returns, pool)[groups.trajectory] - self.penalty * steps.flag("off_strategy")
        columns: dict[str, Any] = {"advantage": np.where(writes, strategy, action), "strategy_advantage": strategy}
        if self.rollouts:
            return columns | {"token_mask": own_tokens(steps)}
        if TOKEN_MARKERS not in steps:
            return columns
        tokens = Tokens(steps, TOKEN_MARKERS)
        block = marked(tokens, "strategy")
        has_block = np.bincount(tokens.row, block, len(steps)) > 0
        block &= (Chain.of(steps).backwards().sums(has_block) == 1)[tokens.row]  # a later match is part of the play
        return columns | tokens.columns(np.where(block, strategy[tokens.row], columns["advantage"][tokens.row]))

    def _strategies(self, groups: Groups) -> Ints:
        if not self.rollouts:
            return groups.first_named("strategy")
        rows = groups.steps.arrow.select(["episode", "parent_episode"]).take(groups.first).to_pylist()
        roots = [episode_name(row["episode" if row["parent_episode"] is None else "parent_episode"]) for row in rows]
        return np.unique(roots, return_inverse=True)[1]
