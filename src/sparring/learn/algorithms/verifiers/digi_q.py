"""Digi-Q: a critic by temporal differences, and an actor distilled from best-of-n."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from sparring.core.errors import SparringError
from sparring.core.seeding import derive
from sparring.credit.estimator import Fraction
from sparring.distributed.ranks import on_first_rank
from sparring.learn.algorithms.base import configurable
from sparring.learn.algorithms.common.decisions import LoggedDecision, trajectories
from sparring.learn.algorithms.common.minibatch_learner import MinibatchLearner
from sparring.learn.algorithms.verifiers.base import EncodedQueries, ValueRegression
from sparring.learn.model import nll_backward
from sparring.policies import Decision, Request, load_policy
from sparring.policies.loading import describe_policy, label
from sparring.policies.network.layers import TargetNetwork
from sparring.policies.wrappers import distinct, propose, usable
from sparring.steer.likelihood import Proposal, rows_for
from sparring.steer.scorer import Ballot, Query, ScorerInfo
from sparring.steer.scorers.value_model import ValueModel
from sparring.steer.steered import Steered
from sparring.tables import Steps
from sparring.tables.table import Ints


@configurable
class DigiQ(ValueRegression):
    """Trains a `value-model` by temporal differences, from logs alone: the values of the policy that played them.

        loss = (Q(s, a) - r - gamma * V'(s'))^2 + (V(s) - Q'(s, a))^2,  Q' and V' are target networks

    A truncated row that does not say what came next is left out.

    Paper: Digi-Q's critic, arXiv:2502.15760.
    Follows: the authors' code, whose two pairs of Q and V are the scorer's `heads`. Unlike there, V'(s') counts after a
    truncation, the features are not tuned first, and a head's Q and V share their weights.

    Attributes:
        gamma: The discount for each of the agent's own decisions.
        target_rate: After each gradient step, the target networks go this share of the way.
    """

    gamma: Fraction = 0.95
    target_rate: Annotated[float, Field(gt=0, le=1)] = 0.1

    def examples(self, logs: list[list[LoggedDecision]]) -> "_TDExamples":
        known = [x for own in logs for x in own if x.terminated or x.after]
        if not known:
            raise SparringError("No row of the data terminates, or says what came next. Add 'next_observation'.")
        return _TDExamples(self.scorer, known, self)

    def build(self) -> None:
        super().build()
        self.target = TargetNetwork(self.scorer.regressor.module)

    def _step(self, number: int, rate: float) -> dict[str, float]:
        metrics = super()._step(number, rate)
        self.target.soft_update(self.target_rate)
        return metrics


class _TDExamples:
    """Logged transitions, with the temporal-difference loss of Q and V."""

    def __init__(self, scorer: ValueModel, made: Sequence[LoggedDecision], learner: DigiQ) -> None:
        states = [Query.of(x.agent, view) for x in made for view in (x.view, x.after or x.view)]
        self._asked, self._learner = EncodedQueries(scorer, [x.query for x in made] + states), learner
        self._reward = torch.tensor([x.reward for x in made], dtype=torch.float64)
        self._discount = torch.tensor([0.0 if x.terminated else learner.gamma for x in made], dtype=torch.float64)

    def __len__(self) -> int:
        return len(self._reward)

    def loss(self, rows: Ints) -> Tensor:
        now, slow = len(self) + 2 * rows, self._learner.target
        q_error = self._asked(rows) - self._reward[rows] - self._discount[rows] * self._asked(now + 1, slow)
        return (q_error.square() + (self._asked(now) - self._asked(rows, slow)).square()).mean()


@configurable
class DigiQActor(MinibatchLearner):
    """Distils best-of-n into a policy, in the states of a log and without playing.

        loss = -mean of [Q(s, best) - V(s) > threshold] * log policy(best | s)

    Paper: Digi-Q's actor, arXiv:2502.15760.
    Follows: the authors' code: the candidates are drawn once, before training.

    Attributes:
        teacher: A steered policy, such as a run of `digi-q`. Its base proposes, and its scorer gives Q and V.
        n: The candidates in each state. One is the logged action.
        threshold: On the scale of the returns.
    """

    teacher: Any
    n: PositiveInt = 16
    threshold: float = 0.1

    def read(self, steps: Steps) -> int:
        teacher = load_policy(self.teacher, self.context.games[0])
        if not (isinstance(teacher, Steered) and ScorerInfo(teacher.scorer).values):
            raise SparringError(f"The teacher {label(self.teacher)} has no scorer with values. Name a run of digi-q.")
        self.teacher = describe_policy(teacher, self.teacher)  # so that a resumed run has the same checkpoint
        best, states = self._best_actions(teacher, steps)
        if not best:
            raise SparringError(f"No action has an advantage above {self.threshold:g}. Lower learner.threshold.")
        self._best, _ = rows_for(self.policy, [*best.values()])
        self._place = np.full(states, -1)  # each state's row among those, if it has one
        self._place[[*best]] = np.arange(len(best))
        return states

    def backward(self, examples: Ints) -> dict[str, float]:
        places = self._place[examples]
        kept = places[places >= 0]
        loss = nll_backward(self.model, self._best.take(kept), len(examples)) if len(kept) else 0.0
        return {"loss": loss, "kept": len(kept) / len(examples)}

    @on_first_rank  # so that a teacher behind an API is paid once
    def _best_actions(self, teacher: Steered, steps: Steps) -> tuple[dict[int, Proposal], int]:
        """The best candidate in each state where it passes the threshold, and how many states there are."""
        ballots, best = self._ballots(teacher, steps), {}
        values = teacher.scorer.values([ballot.request for ballot in ballots])
        for row, ((request, own), q, v) in enumerate(zip(ballots, teacher.scored(ballots), values, strict=True)):
            if max(q) - v > self.threshold:
                best[row] = Proposal(request.agent, request.view, own[q.index(max(q))].action)
        return best, len(ballots)

    def _ballots(self, teacher: Steered, steps: Steps) -> list[Ballot]:
        made = [x for own in trajectories(steps, self.context.games) for x in own if x.action is not None]
        requests = [
            Request(view=x.view, agent=x.agent, episode=row, seed=derive(self.context.seed, "actor", row))
            for row, x in enumerate(made)
        ]
        tries = propose([teacher.policy] * len(made), requests, self.n - 1) if self.n > 1 else [[]] * len(made)
        return [
            Ballot(request, distinct(usable([Decision(x.action), *own], x.view)))
            for x, request, own in zip(made, requests, tries, strict=True)
        ]
