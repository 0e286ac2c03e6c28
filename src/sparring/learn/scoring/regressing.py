"""What the learners of a `value-model` share."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, NonNegativeInt
from pydantic.dataclasses import dataclass
from torch import Tensor

from sparring.errors import SparringError
from sparring.learn.from_data.learner import FromData
from sparring.learn.learner import Lesson
from sparring.learn.networks.learner import SETTINGS
from sparring.learn.scoring.logs import Logged, trajectories
from sparring.learn.scoring.searching import scorer_of
from sparring.steer.regressors.query import Query
from sparring.steer.scorers.value_model import ValueModel
from sparring.tables import Steps
from sparring.tables.table import Ints

Discount = Annotated[float, Field(ge=0, le=1)]


class Asked:
    """Queries in the form that the scorer's module takes. Equal ones are encoded, and run, only once."""

    def __init__(self, scorer: ValueModel, queries: Sequence[Query]) -> None:
        places: dict[Query, int] = {}
        self._place = np.array([places.setdefault(query, len(places)) for query in queries])
        self._inputs, self._scorer = scorer.inputs([*places]), scorer

    def __call__(self, rows: Ints, module: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """[heads, rows]"""
        module = module or self._scorer.regressor.module
        assert module
        different, case = map(torch.from_numpy, np.unique(self._place[rows], return_inverse=True))
        return module(self._inputs.index_select(0, different)).index_select(1, case)


class Labelled:
    """Queries with fixed targets. A target also holds for the same query with fewer of its moves, down to V."""

    def __init__(self, scorer: ValueModel, examples: Sequence[tuple[Query, float]]) -> None:
        shorter = [(query.first(n), target) for query, target in examples for n in range(len(query.moves) + 1)]
        self._asked = Asked(scorer, [query for query, _ in shorter])
        self._targets = torch.tensor([target for _, target in shorter], dtype=torch.float64)
        self._sizes = np.array([len(query.moves) + 1 for query, _ in examples])
        self._starts = np.cumsum(self._sizes) - self._sizes

    def __len__(self) -> int:
        return len(self._sizes)

    def loss(self, examples: Ints) -> Tensor:
        sizes = self._sizes[examples]
        rows = np.repeat(self._starts[examples] - np.cumsum(sizes) + sizes, sizes) + np.arange(sizes.sum())
        return (self._asked(rows) - self._targets[rows]).square().mean()


def descend(loss: Tensor) -> dict[str, float]:
    loss.backward()
    return {"loss": loss.item()}


@dataclass(kw_only=True, config=SETTINGS)
class Regressing(FromData):
    """Fits a `value-model` to logged episodes."""

    batch_size: NonNegativeInt = 0

    @abstractmethod
    def examples(self, logs: list[list[Logged]]) -> Any:
        """Something with a length, and with the `loss(rows)` of some of them."""

    def read(self, steps: Steps, lesson: Lesson) -> int:
        self._examples = self.examples(trajectories(steps, lesson.games))
        return len(self._examples)

    def prepare(self, policy: Any, lesson: Lesson) -> None:
        self.scorer: ValueModel = scorer_of(policy, lesson, self.name, ValueModel, "value-model")
        if not lesson.rewarded:
            raise SparringError(f"The learner {self.name} needs rewards. Name their column: --column reward=NAME.")
        super().prepare(policy, lesson._replace(held_out=None))
        self._unseen = lesson.held_out and self.examples(trajectories(lesson.held_out, lesson.games))

    def backward(self, examples: Ints) -> dict[str, float]:
        return descend(self._examples.loss(examples))

    @torch.no_grad()
    def held_out_logprob(self) -> float:
        """Of the targets under a unit normal around the predictions, without its constant."""
        assert self._unseen
        return -self._unseen.loss(np.arange(len(self._unseen))).item() / 2
