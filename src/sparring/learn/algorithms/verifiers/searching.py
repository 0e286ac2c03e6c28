"""Learners whose examples come from trees that the base policy grows, anew for each update."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic.dataclasses import dataclass

from sparring.core.errors import SparringError
from sparring.games.base import name_of
from sparring.learn.algorithms.base import LearnerContext
from sparring.learn.algorithms.common.from_data import FromData
from sparring.learn.algorithms.common.network_learner import SETTINGS
from sparring.play.config import EpisodeSpec
from sparring.play.runner import report_failures
from sparring.play.tabulation import NO_STEPS
from sparring.play.tree_search import Explorer, Node
from sparring.policies.wrappers import spent
from sparring.steer.steered import Steered
from sparring.tables import Steps


@dataclass(kw_only=True, config=SETTINGS)
class TreeLearner(FromData):
    """An update has a tree for each of the run's `episodes`. The trained seats take turns to be its agent."""

    trains: ClassVar[tuple[type, str]]  # the class of scorer, and its name

    @abstractmethod
    def examples(self, explorer: Explorer, roots: Sequence[Node]) -> list[tuple[Node, dict[str, Any]]]:
        """Grow the trees, and keep what `backward` needs. For each example, a child and columns for the step table."""

    def read(self, steps: Steps, context: LearnerContext) -> int:
        raise SparringError(f"The learner {self.name} searches the game, and has no use for `data`.")

    def prepare(self, policy: Any, context: LearnerContext) -> None:
        if context.data is not None:
            self.read(context.data, context)
        self.policy, self._context, self._seed = policy, context, context.seed
        self.scorer = scorer_of(policy, context, self.name, *self.trains)

    def update(self, steps: Steps, others: Steps | None = None) -> tuple[Steps, dict[str, float]]:
        specs, explorer = self._context.specs(self._updates), Explorer(self._context.rollout_config)
        roots = explorer.plant(*zip(*map(self._seated, specs), strict=True))
        report_failures([root.line for root in roots if root.line.failed], len(roots))
        found = self.examples(explorer, [root for root in roots if not root.ended])
        used = spent(columns for root in roots for columns in root.tree.calls)
        metrics = {"examples": len(found), "failed_branches": sum(len(root.tree.errors) for root in roots)}
        logged = {key: x for key, x in (metrics | used).items() if x or key == "examples"}
        if not found:
            self._updates += 1
            return Steps(NO_STEPS), logged
        self._count = len(found)
        rows = [_row(number, node) | columns for number, (node, columns) in enumerate(found)]
        return Steps(rows), logged | super().update(steps)[1]

    def _seated(self, spec: EpisodeSpec) -> tuple[EpisodeSpec, str]:
        """With the base in the trained seats, and one of those."""
        own = [agent for agent, (_, policy) in spec.seats.items() if policy is self.policy]
        base = {agent: (spec.seats[agent][0], self.policy.policy) for agent in own}  # type: ignore[attr-defined]
        lap = spec.episode // len(self._context.games)
        return spec._replace(seats={**spec.seats, **base}), own[lap % len(own)]


def scorer_of(policy: Any, context: LearnerContext, learner: str, kind: type, name: str) -> Any:
    """The scorer that this learner is to train, which is told its games."""
    if not (isinstance(policy, Steered) and isinstance(policy.scorer, kind)):
        raise SparringError(
            f"The learner {learner} trains the scorer of a steered policy. Set policy.kind=best-of-n, policy.base=NAME "
            f"and policy.scorer={name}."
        )
    policy.trained_on = [name_of(game) for game in context.games]
    return policy.scorer


def _row(number: int, node: Node) -> dict[str, Any]:
    assert node.parent
    assert node.decision
    line, agent = node.line, node.tree.agent
    about = {"game": line.about["game"], "group": number, "episode": number, "agent": agent}
    seen = {"policy": line.spec.seats[agent][0], "observation": node.parent.request.view.observation}
    return about | seen | {"turn": 0, "action": node.decision.action, "reward": 0.0}
