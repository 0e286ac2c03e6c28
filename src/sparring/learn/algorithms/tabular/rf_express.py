"""RF-Express: exploration that reads no reward."""

from contextlib import AbstractContextManager
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from sparring import Steps
from sparring.learn import Metrics, configurable
from sparring.learn.algorithms.tabular.base import TableLearner
from sparring.learn.algorithms.tabular.model import CountedModel, bellman

_UNTRIED = 1e6  # times the bonus of one try. Were it infinite, a small chance of getting there would tie with a large.


@configurable
class RFExpress(TableLearner):
    """Reward-free exploration: plays greedily on W, a bound on the error of its model, so that its log covers the game.

        W_h(s, a) = 15 H^2 beta / n + (1 + 1 / H) E max W_(h+1),  beta = ln(3 S A H / delta) + S ln(8e (n + 1))

    n counts the tries of a in s at step h. The log is the run's folder `steps`, which is whole with keep_steps=0, and
    serves as `data`. W changes only between updates, so give each few episodes. The saved `q-table` is the plan for
    the game's own reward, and `gamma` is for that alone. The metric `bound` is the largest W at the start.

    Paper: arXiv:2007.13442.
    Follows: the paper, as a public implementation on rlberry has it, without the cap on W. Ours: an untried move has a
    huge W, S, A and H are the largest numbers of states, moves and steps so far, and it stops only after `updates`.

    Attributes:
        power: 1, or 0.5 for RF-UCRL, which has the bonus H sqrt(beta / n), and no factor 1 + 1 / H.
        delta: The probability with which the bound may fail.
    """

    power: Annotated[float, Field(ge=0.5, le=1, multiple_of=0.5)] = 1.0
    delta: Annotated[float, Field(gt=0, lt=1)] = 0.1

    def build(self) -> None:
        self.model, self.by_step, self.bound = CountedModel(), CountedModel(), 0.0

    def bonus(self, count: Any, states: int, actions: int, horizon: int) -> Any:
        beta = np.log(3 * states * actions * horizon / self.delta) + states * np.log(8 * np.e * (count + 1))
        return 15 * horizon**2 * beta / count if self.power == 1 else horizon * np.sqrt(beta / count)

    def exploring(self) -> AbstractContextManager[None]:
        met, greedy = self.by_step.tallies, self.policy.greedy
        horizon = 1 + max((state.step for state in met), default=0)
        sizes = len({state[:2] for state in met}) or 1, max((len(state.legal) for state in met), default=1), horizon
        factor = 1 + 1 / horizon if self.power == 1 else 1
        w, _ = self.by_step.plan(
            lambda outlook: self.bonus(outlook.tries, *sizes) + factor * outlook.expected,
            untried=_UNTRIED * self.bonus(1, *sizes),
        )
        self.bound = max((max(row) for state, row in w.items() if not state.step), default=0.0)
        return self.policy.exploring(lambda state: greedy(w.get(state, [0.0] * len(state.legal))))

    def learn(self, steps: Steps) -> Metrics:
        self.model.add(self.moves(steps))
        for move in self.moves(steps, finite=True):
            after = move.after and move.after._replace(step=move.step + 1)
            self.by_step.add([move._replace(state=move.state._replace(step=move.step), after=after)])
        metrics = {"tried": sum(map(len, self.model.tallies.values()))} | ({"bound": self.bound} if self.bound else {})
        return metrics | self.adopt(*self.model.plan(bellman(self.gamma), self.policy.q))
