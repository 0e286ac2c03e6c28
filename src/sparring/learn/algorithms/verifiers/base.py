"""The base classes of the learners that train a scorer, from logs or by tree search, and a value model's examples."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import NonNegativeInt
from torch import Tensor

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.games.base import name_of
from sparring.learn.algorithms.base import LearnerContext, Metrics, configurable
from sparring.learn.algorithms.common.decisions import LoggedDecision, trajectories
from sparring.learn.algorithms.common.minibatch_learner import MinibatchLearner
from sparring.play.config import EpisodeSpec
from sparring.play.runner import report_failures
from sparring.play.tabulation import NO_STEPS
from sparring.play.tree_search import Explorer, Node
from sparring.policies.wrappers import spent
from sparring.steer.likelihood import Proposal
from sparring.steer.scorer import Query
from sparring.steer.scorers.value_model import ValueModel
from sparring.steer.steered import Steered
from sparring.tables import Steps
from sparring.tables.table import Ints


@configurable
class ScorerLearner(MinibatchLearner):
    """Base class of the learners that train the scorer of a steered policy."""

    needs_rewards: ClassVar = True
    trains_scorer: ClassVar = True
    scorer_class: ClassVar[type] = ValueModel

    batch_size: NonNegativeInt = 0

    def attach(self, policy: Any, context: LearnerContext) -> None:
        if not (isinstance(policy, Steered) and isinstance(policy.scorer, self.scorer_class)):
            raise SparringError(
                f"The learner {self.name} trains the scorer of a steered policy. Set policy.kind=best-of-n, "
                f"policy.base=NAME and policy.scorer={registry.name_of('scorer', self.scorer_class)}."
            )
        policy.trained_on = [name_of(game) for game in context.games]
        self.scorer: Any = policy.scorer
        self._examples: Any = None
        super().attach(policy, context)

    def backward(self, examples: Ints) -> dict[str, float]:
        loss = self._examples.loss(examples)
        loss.backward()
        return {"loss": loss.item()}


@configurable
class ValueRegression(ScorerLearner):
    """Fits a `value-model` to logged episodes."""

    @abstractmethod
    def examples(self, logs: list[list[LoggedDecision]]) -> Any:
        """Something with a length, and with the `loss(rows)` of some of them."""

    def read(self, steps: Steps) -> int:
        self._examples = self.examples(trajectories(steps, self.context.games))
        return len(self._examples)

    def read_held_out(self, steps: Steps) -> None:
        self._unseen = self.examples(trajectories(steps, self.context.games))

    @torch.no_grad()
    def held_out_logprob(self) -> float:
        """The log-density of the targets under a unit normal around the predictions, without its constant."""
        return -self._unseen.loss(np.arange(len(self._unseen))).item() / 2


@configurable
class TreeLearner(ScorerLearner):
    """Grows a tree for each of an update's `episodes`. The trained agents take turns to be the one that searches."""

    data_use: ClassVar = "none"

    @abstractmethod
    def examples(self, explorer: Explorer, roots: Sequence[Node]) -> list[tuple[Node, dict[str, Any]]]:
        """Grow the trees, and keep what `backward` needs. For each example, a child and columns for the step table."""

    def read(self, steps: Steps) -> int:
        return 0  # its examples come from `credit`

    def credit(self, steps: Steps, others: Steps | None = None) -> Steps:
        """Grow this update's trees, and return a row for each example that they give."""
        specs, explorer = self.context.specs(self.updates), Explorer(self.context.rollout_config)
        roots = explorer.plant(*zip(*map(self._with_base, specs), strict=True))
        report_failures([root.line for root in roots if root.line.failed], len(roots))
        found = self.examples(explorer, [root for root in roots if not root.ended])
        used = spent(columns for root in roots for columns in root.tree.calls)
        metrics = {"examples": len(found), "failed_branches": sum(len(root.tree.errors) for root in roots)}
        self._search_metrics = {key: x for key, x in (metrics | used).items() if x or key == "examples"}
        self._count = len(found)
        return Steps([_row(number, node) | columns for number, (node, columns) in enumerate(found)] or NO_STEPS)

    def learn(self, steps: Steps) -> Metrics:
        return self._search_metrics | (super().learn(steps) if self._count else {})

    def _with_base(self, spec: EpisodeSpec) -> tuple[EpisodeSpec, str]:
        """The episode with the base policy for the trained agents, and which of those searches."""
        own = [agent for agent, (_, policy) in spec.policies.items() if policy is self.policy]
        base = {agent: (spec.policies[agent][0], self.policy.policy) for agent in own}
        lap = spec.episode // len(self.context.games)
        return spec._replace(policies={**spec.policies, **base}), own[lap % len(own)]


def proposal_of(node: Node) -> Proposal:
    """The action that led to this node, with the view in which it was taken."""
    assert node.parent
    assert node.decision
    return Proposal(node.tree.agent, node.parent.request.view, node.decision.action)


def _row(number: int, node: Node) -> dict[str, Any]:
    agent, view, action = proposal_of(node)
    policy, _ = node.line.spec.policies[agent]
    about = {"game": node.line.about["game"], "group": number, "episode": number, "agent": agent, "policy": policy}
    return about | {"observation": view.observation, "turn": 0, "action": action, "reward": 0.0}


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
