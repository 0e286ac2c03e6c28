from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from sparring.errors import SparringError
from sparring.learn.learner import Lesson
from sparring.learn.networks.critics import Target
from sparring.learn.networks.learner import SETTINGS
from sparring.learn.scoring.logs import Logged
from sparring.learn.scoring.regressing import Asked, Discount, Regressing
from sparring.steer.regressors.query import Query
from sparring.steer.scorers.value_model import ValueModel
from sparring.tables.table import Ints


@dataclass(kw_only=True, config=SETTINGS)
class DigiQ(Regressing):
    """Trains a `value-model` by temporal differences, from logs alone: the values of the policy that played them.

        loss = (Q(s, a) - r - gamma * V'(s'))^2 + (V(s) - Q'(s, a))^2,  Q' and V' are slow copies

    A truncated row that does not say what came next is left out.

    Paper: Digi-Q's critic, arXiv:2502.15760.
    Follows: the authors' code, whose two pairs of Q and V are the scorer's `heads`. Unlike there, V'(s') counts after a
    truncation, the features are not tuned first, and a head's Q and V share their weights.

    Attributes:
        gamma: The discount for each of the agent's own decisions.
        target_rate: After each gradient step, the slow copies go this share of the way.
    """

    gamma: Discount = 0.95
    target_rate: Annotated[float, Field(gt=0, le=1)] = 0.1

    def examples(self, logs: list[list[Logged]]) -> "_Transitions":
        if not (known := [x for own in logs for x in own if x.terminated or x.after]):
            raise SparringError("No row of the data terminates, or says what came next. Add 'next_observation'.")
        return _Transitions(self.scorer, known, self)

    def prepare(self, policy: Any, lesson: Lesson) -> None:
        super().prepare(policy, lesson)
        module = self.scorer.regressor.module
        assert module
        self.target = Target(module)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"target": dict(self.target.state_dict())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.target.load_state_dict(state["target"])

    def _step(self, number: int, rate: float) -> dict[str, float]:
        metrics = super()._step(number, rate)
        self.target.follow(self.target_rate)
        return metrics


class _Transitions:
    def __init__(self, scorer: ValueModel, made: Sequence[Logged], learner: DigiQ) -> None:
        states = [Query.of(x.agent, view) for x in made for view in (x.view, x.after or x.view)]
        self._asked, self._learner = Asked(scorer, [x.query for x in made] + states), learner
        self._reward = torch.tensor([x.reward for x in made], dtype=torch.float64)
        self._discount = torch.tensor([learner.gamma * (not x.terminated) for x in made], dtype=torch.float64)

    def __len__(self) -> int:
        return len(self._reward)

    def loss(self, rows: Ints) -> Tensor:
        now, slow = len(self) + 2 * rows, self._learner.target
        q_error = self._asked(rows) - self._reward[rows] - self._discount[rows] * self._asked(now + 1, slow)
        return (q_error.square() + (self._asked(now) - self._asked(rows, slow)).square()).mean()
