from typing import Any

import numpy as np
from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from sparring.errors import SparringError
from sparring.learn.from_data.learner import FromData
from sparring.learn.learner import Lesson
from sparring.learn.networks.learner import SETTINGS
from sparring.learn.scoring.logs import trajectories
from sparring.policies import Decision, Request, load_policy
from sparring.policies.candidates import distinct, propose, usable
from sparring.policies.loading import describe_policy, label
from sparring.seeds import derive
from sparring.steer.likelihood import Move, rows_for
from sparring.steer.scorer import Ballot
from sparring.steer.steered import Steered
from sparring.tables import Steps
from sparring.tables.table import Ints


@dataclass(kw_only=True, config=SETTINGS)
class DigiQActor(FromData):
    """Distils best-of-n into a policy, in the states of a log and without playing.

        loss = -mean of [Q(s, best) - V(s) > threshold] * log policy(best | s)

    Paper: Digi-Q's actor, arXiv:2502.15760.
    Follows: the authors' code: the candidates are drawn once, before training.

    Attributes:
        teacher: A steered policy, such as a run of `digi-q`. Its base proposes, and its scorer gives Q and V.
        n: The candidates in each state. One is the logged move.
        threshold: On the scale of the returns.
    """

    teacher: Any
    n: PositiveInt = 16
    threshold: float = 0.1

    def read(self, steps: Steps, lesson: Lesson) -> int:
        teacher = load_policy(self.teacher, lesson.games[0])
        if not (isinstance(teacher, Steered) and hasattr(teacher.scorer, "values")):
            raise SparringError(f"The teacher {label(self.teacher)} has no scorer with values. Name a run of digi-q.")
        if isinstance(self.policy, Steered):
            raise SparringError("digi-q-actor trains a plain policy. Use hf:NAME, network or trainable-table.")
        self.teacher = describe_policy(teacher, self.teacher)  # so that a resumed run has the same checkpoint
        ballots, best = self._ballots(teacher, steps, lesson), dict[int, Move]()
        values = teacher.scorer.values([ballot.request for ballot in ballots])
        for row, ((request, own), q, v) in enumerate(zip(ballots, teacher.scored(ballots), values, strict=True)):
            if max(q) - v > self.threshold:
                best[row] = Move(request.agent, request.view, own[q.index(max(q))].action)
        if not best:
            raise SparringError(f"No move has an advantage above {self.threshold:g}. Lower learner.threshold.")
        self._best, self._place = rows_for(self.policy, [*best.values()])[0], np.full(len(ballots), -1)
        self._place[[*best]] = np.arange(len(best))
        return len(ballots)

    def backward(self, examples: Ints) -> dict[str, float]:
        total, kept = 0.0, (places := self._place[examples])[places >= 0]
        for scores in self.policy.score(self._best.take(kept), entropy=False) if len(kept) else ():
            if (loss := -scores.logprob.sum() / len(examples)).requires_grad:
                loss.backward()
            total += loss.item()
        return {"loss": total, "kept": len(kept) / len(examples)}

    def _ballots(self, teacher: Steered, steps: Steps, lesson: Lesson) -> list[Ballot]:
        made = [x for own in trajectories(steps, lesson.games) for x in own if x.action is not None]
        requests = [
            Request(view=x.view, agent=x.agent, episode=row, seed=derive(lesson.seed, "actor", row))
            for row, x in enumerate(made)
        ]
        tries = propose([teacher.policy] * len(made), requests, self.n - 1) if self.n > 1 else [[]] * len(made)
        return [
            Ballot(request, distinct(usable([Decision(x.action), *own], x.view)))
            for x, request, own in zip(made, requests, tries, strict=True)
        ]
