"""ROSAC: subtasks that must work in any order."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Literal

from sparring import SparringError, Steps
from sparring.learn import Fraction, Metrics, configurable
from sparring.learn.algorithms.tabular.model import CountedModel
from sparring.learn.algorithms.tabular.q_learning import QLearning
from sparring.policies import TableState

ADVERSARY = "adversary"


@configurable
class ROSAC(QLearning):
    """Robust subtask learning: `q-learning` in a game such as `subtasks`, whose `adversary` picks what comes next.

        on finishing a subtask:  y = r + gamma * min over the next subtask k of V(the state in which k starts)

    The adversary is that minimum, and learns nothing but where each of its picks leads. The table plays it too.

    Paper: arXiv:2302.02984.
    Follows: the authors' code for the target and the adversary. Ours: one table in place of a SAC for each subtask,
    and the bonus for finishing is the game's.

    Attributes:
        next: `min`, or `mean` for an adversary that picks at random in training. The saved one always picks the worst.
        adversary_epsilon: With `min`, the share of its picks in training that are random.
    """

    next: Literal["min", "mean"] = "min"
    adversary_epsilon: Fraction = 0.15

    def build(self) -> None:
        if ADVERSARY not in self.context.agents or len(self.context.agents) != 2:
            raise SparringError(f"rosac plays one agent and its `{ADVERSARY}`. Wrap the game in `subtasks`.")
        if self.next == "mean" and self.adversary_epsilon != ROSAC.adversary_epsilon:
            raise SparringError("With next=mean the adversary always picks at random. Leave out adversary_epsilon.")
        super().build()
        self.starts = CountedModel()

    def exploring(self) -> AbstractContextManager[None]:
        table, own, its = self.policy, self.current(self.epsilon), self.adversary_epsilon if self.next == "min" else 1
        return table.exploring(lambda state: table.greedy(table.q(state), its if state.agent == ADVERSARY else own))

    def learn(self, steps: Steps) -> Metrics:
        moves = self.moves(steps, together=True)
        [player] = set(self.context.agents) - {ADVERSARY}  # a pick that was cut off ends in the adversary's own view
        picks = [move for move in moves if move.state.agent == ADVERSARY]
        self.starts.add(pick._replace(after=pick.after and pick.after._replace(agent=player)) for pick in picks)
        metrics = self.learn_moves(move for move in moves if move.state.agent != ADVERSARY)
        for state in self.starts.tallies:
            self.policy.assign(state, [-self._worth(state, pick) for pick in state.legal])
        return metrics

    def successors(self, after: TableState) -> Iterable[tuple[float, TableState]]:
        choice = after._replace(agent=ADVERSARY)  # likewise for a move that was cut off before a pick
        picks = [*self.starts.tallies.get(choice, ())]
        if not picks:
            return super().successors(after)
        if self.next == "min":
            picks = [min(picks, key=lambda pick: self._worth(choice, pick))]
        return [(p / len(picks), s) for pick in picks for s, p in self.starts.chances(choice, pick).items() if s]

    def _worth(self, choice: TableState, pick: str) -> float:
        return sum(p * max(self.policy.q(s)) for s, p in self.starts.chances(choice, pick).items() if s)
