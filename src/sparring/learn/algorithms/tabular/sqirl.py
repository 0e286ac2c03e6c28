"""SQIRL: random play, and a few steps of Q-iteration."""

from contextlib import AbstractContextManager

from pydantic import PositiveInt

from sparring import Steps
from sparring.learn import Metrics, configurable
from sparring.learn.algorithms.tabular.base import TableLearner
from sparring.learn.algorithms.tabular.model import CountedModel, bellman
from sparring.policies import TableState


@configurable
class SQIRL(TableLearner):
    """Shallow Q-iteration via RL: fixes a `q-table` one step of the episode at a time, from random play.

        Q_1 = the mean return that followed,  Q_j = the mean of r + gamma * max Q_(j-1)(s', .),  play Q_depth

    Update t plays the table before step t, and at random from there on. So give it an update for each step of the
    longest episode, and many episodes, such as 1,000. Q_1 counts nothing after a truncation.

    Paper: arXiv:2312.08369.
    Follows: the authors' code. Ours: means in place of their network, and one table for all steps, so an observation
    that comes round again keeps the values that it got first.

    Attributes:
        depth: k. `sparring check` prints the least that is enough, for a game that can be enumerated.
    """

    depth: PositiveInt = 1

    def exploring(self) -> AbstractContextManager[None]:
        table, fixed = self.policy, self.updates
        return table.exploring(lambda state: table.greedy(table.q(state), epsilon=float(state.step >= fixed)))

    def learn(self, steps: Steps) -> Metrics:
        moves = [move for move in self.moves(steps) if move.step >= self.updates]
        model = CountedModel(moves)

        def first(state: TableState) -> list[float]:
            return [model.mean_return(state, action) for action in state.legal]

        q, backups = {state: first(state) for state in model.tallies}, 0
        if self.depth > 1:
            q, backups = model.plan(bellman(self.gamma), first, sweeps=self.depth - 1)
        new = [move.state for move in moves if move.step == self.updates and move.state[:2] not in self.policy.values]
        return self.adopt({state: q[state] for state in new}, backups)
