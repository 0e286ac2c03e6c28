"""The base class of the learners whose examples come from tree search with the base policy."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from sparring.core.errors import SparringError
from sparring.games.base import name_of
from sparring.learn.algorithms.base import LearnerContext, Metrics, configurable
from sparring.learn.algorithms.common.minibatch_learner import MinibatchLearner
from sparring.play.config import EpisodeSpec
from sparring.play.runner import report_failures
from sparring.play.tabulation import NO_STEPS
from sparring.play.tree_search import Explorer, Node
from sparring.policies.wrappers import spent
from sparring.steer.steered import Steered
from sparring.tables import Steps


@configurable
class TreeLearner(MinibatchLearner):
    """Grows a tree for each of an update's `episodes`. The trained agents take turns to be the one that searches."""

    data_use: ClassVar = "none"
    trains_scorer: ClassVar = True
    trains: ClassVar[tuple[type, str]]  # the class of scorer, and its name

    @abstractmethod
    def examples(self, explorer: Explorer, roots: Sequence[Node]) -> list[tuple[Node, dict[str, Any]]]:
        """Grow the trees, and keep what `backward` needs. For each example, a child and columns for the step table."""

    def read(self, steps: Steps, context: LearnerContext) -> int:
        return 0  # its examples come from `credit`

    def attach(self, policy: Any, context: LearnerContext) -> None:
        self.scorer = scorer_of(policy, context, self.name, *self.trains)
        super().attach(policy, context)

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
        own = [agent for agent, (_, policy) in spec.seats.items() if policy is self.policy]
        base = {agent: (spec.seats[agent][0], self.policy.policy) for agent in own}
        lap = spec.episode // len(self.context.games)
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
