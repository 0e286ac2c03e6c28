"""Tabular Q-learning, which may average in a mapped space, and keep gains and losses apart."""

from collections.abc import Callable, Iterable
from math import exp, log
from statistics import fmean
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from sparring import SparringError, Steps
from sparring.learn import Metrics, Schedule, configurable
from sparring.learn.algorithms.tabular.base import EpsilonGreedy, Move
from sparring.policies import QTable, TableState

_MAPPINGS: dict[str, tuple[Callable[[float], float], Callable[[float], float]]] = {  # each with its inverse
    "identity": (float, float),
    "log": (log, exp),
    "log-linear": (lambda q: log(q) if q < 1 else q - 1, lambda x: exp(x) if x < 0 else x + 1),
}
_FLOOR = 0.01687


@configurable
class QLearning(EpsilonGreedy):
    """Q-learning for a `q-table`: one step for each row, in order of play. A state is the agent's observation.

        y = r + gamma * max Q(s', .),  Q += learning_rate * (y - Q)

    With a `mapping` f, each channel j of the reward has its own values, and a* is the best move by their sum:

        U = Q_j + mix * (r_j + gamma * Q_j(s', a*) - Q_j),  f(Q_j) += learning_rate * (f(U) - f(Q_j))

    Paper: Watkins and Dayan, "Q-learning", Machine Learning 1992.
    Follows: the paper, but the table changes after each batch of episodes. For the mappings see `mapped-q`.

    Attributes:
        learning_rate: The share of the way to the target that a value goes at each step, or a schedule.
        mapping: `identity`, `log`, or `log-linear`, which is the logarithm up to 1 and a straight line above.
        channels: `one`, or `signs` for the positive and the negative part of the reward.
        mix: The share of the way that is gone before the mapping. Near 1, a logarithm undervalues what is left to luck.
        floor: Under a logarithm, the least value of a channel.
    """

    learning_rate: Schedule = 0.1  # type: ignore[assignment]
    mapping: Literal["identity", "log", "log-linear"] = "identity"
    channels: Literal["one", "signs"] = "one"
    mix: Annotated[float, Field(gt=0, le=1)] = 1.0
    floor: PositiveFloat = _FLOOR

    def build(self) -> None:
        if self.mapping == "identity" and self.floor != _FLOOR:
            raise SparringError("Only a logarithm has a `floor`. Leave it out, or set learner.mapping=log.")
        if self.channels == "signs":
            self.gains, self.losses = QTable(), QTable()
            for key, row in self.policy.values.items():  # of a table that was trained before
                self.gains.values[key] = {action: max(x, 0.0) for action, x in row.items()}
                self.losses.values[key] = {action: max(-x, 0.0) for action, x in row.items()}

    def learn(self, steps: Steps) -> Metrics:
        return self.learn_moves(self.moves(steps))

    def learn_moves(self, moves: Iterable[Move]) -> Metrics:
        rate = self.current_rate()
        errors = [self._step(move, rate) ** 2 for move in moves]
        return self.table_metrics() | {"loss": fmean(errors or [0.0])}

    def successors(self, after: TableState) -> Iterable[tuple[float, TableState]]:
        """The states whose values stand for that of `after`, each with its weight."""
        return [(1.0, after)]

    def target(self, channel: QTable, reward: float, after: TableState | None) -> float:
        """y, for one channel's table and its part of the reward."""
        value = 0.0
        for weight, state in self.successors(after) if after else ():
            q = self.policy.q(state)
            value += weight * channel.q(state)[q.index(max(q))]
        return reward + self.gamma * value

    def _step(self, move: Move, rate: float) -> float:
        """Returns the TD error."""
        state, index, mapped = move.state, move.state.legal.index(move.action), self.mapping != "identity"
        if self.channels == "signs":
            channels = [(1, self.gains, max(move.reward, 0.0)), (-1, self.losses, max(-move.reward, 0.0))]
        elif mapped and move.reward < 0:
            raise SparringError(f"A logarithm cannot take the reward {move.reward:g}. Set learner.channels=signs.")
        else:
            channels = [(1, self.policy, move.reward)]
        (f, inverse), floor = _MAPPINGS[self.mapping], self.floor if mapped else -float("inf")
        total, error = self.policy.q(state), 0.0
        total[index] = 0.0
        for sign, channel, reward in channels:
            q, y = channel.q(state), self.target(channel, reward, move.after)
            old = max(q[index], floor)
            q[index] = inverse(f(old) + rate * (f(max(old + self.mix * (y - old), floor)) - f(old)))
            channel.assign(state, q)
            total[index] += sign * q[index]
            error += sign * (y - old)
        self.policy.assign(state, total)
        return error
