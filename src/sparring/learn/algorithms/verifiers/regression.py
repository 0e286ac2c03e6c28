"""The base class of the learners that fit a `value-model` to logs, and their regression examples."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import NonNegativeInt
from torch import Tensor

from sparring.core.errors import SparringError
from sparring.learn.algorithms.base import LearnerContext, configurable
from sparring.learn.algorithms.common.decisions import LoggedDecision, trajectories
from sparring.learn.algorithms.common.minibatch_learner import MinibatchLearner
from sparring.learn.algorithms.verifiers.searching import scorer_of
from sparring.steer.scorer import Query
from sparring.steer.scorers.value_model import ValueModel
from sparring.tables import Steps
from sparring.tables.table import Ints


class EncodedQueries:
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


class Example(NamedTuple):
    """A query whose target is `reward`, plus `discount` times the scorer's own value of `rest`, if there is one."""

    query: Query
    reward: float
    discount: float = 0.0
    rest: Query | None = None


class LabelledQueries:
    """Queries with targets. A target also holds for the same query with fewer of its actions, down to V."""

    def __init__(self, scorer: ValueModel, examples: Sequence[Example]) -> None:
        examples = _with_known_rest(examples) if scorer.model == "table" else examples
        if not examples:
            raise SparringError(
                "Every episode of the data was truncated, and it does not show what the rest would have been worth. "
                "Record them to their end, or add 'next_observation'."
            )
        shorter = [x._replace(query=x.query.first(n)) for x in examples for n in range(len(x.query.actions) + 1)]
        self._asked = EncodedQueries(scorer, [x.query for x in shorter] + [x.rest or x.query for x in shorter])
        self._rewards = torch.tensor([x.reward for x in shorter], dtype=torch.float64)
        self._discounts = torch.tensor([x.discount if x.rest else 0.0 for x in shorter], dtype=torch.float64)
        self._sizes = np.array([len(x.query.actions) + 1 for x in examples])
        self._starts = np.cumsum(self._sizes) - self._sizes

    def __len__(self) -> int:
        return len(self._sizes)

    def loss(self, examples: Ints) -> Tensor:
        sizes = self._sizes[examples]
        rows = np.repeat(self._starts[examples] - np.cumsum(sizes) + sizes, sizes) + np.arange(sizes.sum())
        targets = self._rewards[rows]
        if self._discounts[rows].any():
            with torch.no_grad():
                targets = targets + self._discounts[rows] * self._asked(len(self._rewards) + rows)
        return (self._asked(rows) - targets).square().mean()


def _with_known_rest(examples: Sequence[Example]) -> Sequence[Example]:
    """Drop the examples that bootstrap from a state without any: a table has 0 there, as if the episode had ended."""
    while True:
        known = {_observations(x.query) for x in examples}
        kept = [x for x in examples if x.rest is None or _observations(x.rest) in known]
        if len(kept) == len(examples):
            return kept
        examples = kept


def _observations(query: Query) -> tuple[tuple[str, str], ...]:
    return tuple((agent, view.observation) for agent, view in query.views)


def backpropagate(loss: Tensor) -> dict[str, float]:
    loss.backward()
    return {"loss": loss.item()}


@configurable
class ValueRegression(MinibatchLearner):
    """Fits a `value-model` to logged episodes."""

    needs_rewards: ClassVar = True
    trains_scorer: ClassVar = True

    batch_size: NonNegativeInt = 0

    @abstractmethod
    def examples(self, logs: list[list[LoggedDecision]]) -> Any:
        """Something with a length, and with the `loss(rows)` of some of them."""

    def read(self, steps: Steps, context: LearnerContext) -> int:
        self._examples = self.examples(trajectories(steps, context.games))
        return len(self._examples)

    def attach(self, policy: Any, context: LearnerContext) -> None:
        self.scorer: ValueModel = scorer_of(policy, context, self.name, ValueModel, "value-model")
        super().attach(policy, context)

    def read_held_out(self) -> None:
        self._unseen = self.context.held_out and self.examples(trajectories(self.context.held_out, self.context.games))

    def backward(self, examples: Ints) -> dict[str, float]:
        return backpropagate(self._examples.loss(examples))

    @torch.no_grad()
    def held_out_logprob(self) -> float:
        """The log-density of the targets under a unit normal around the predictions, without its constant."""
        assert self._unseen
        return -self._unseen.loss(np.arange(len(self._unseen))).item() / 2
