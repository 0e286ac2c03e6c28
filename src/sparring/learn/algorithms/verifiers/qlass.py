from collections.abc import Sequence
from random import Random
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from sparring.credit.estimator import Fraction
from sparring.games.base import name_of
from sparring.learn.algorithms.base import configurable
from sparring.learn.algorithms.verifiers.base import Example, LabelledQueries, TreeLearner, proposal_of
from sparring.play.tree_search import Explorer, Node
from sparring.policies import load_policy
from sparring.policies.base import forget
from sparring.policies.loading import describe_policy
from sparring.steer.scorer import Query


@configurable
class QLASS(TreeLearner):
    """Trains a `value-model` on the best outcome below each node of a tree of rollouts.

        Q(node) = reward + gamma * max of Q(child),  label = (Q - min Q) / (max Q - min Q) within the tree

    Paper: arXiv:2502.02584.
    Follows: the authors' code, but any step may pay. The maximum is too hopeful under chance or an opponent. V is the
    mean label, so it is no return.

    Attributes:
        width: The children of a node that is expanded. Each is rolled out, and the rollout stays in the tree.
        depth: No node this deep is expanded.
        success_above, min_depth: A rollout's later nodes are expanded only if it earned more, and they start deeper.
        rollouts: The most in one tree, which grows breadth first. Our addition.
        nodes: At most so many of a tree are learnt from.
        expert: A policy, such as `bot:solver`, whose episode is one more branch of each tree. The base is rolled out
            once from each of its later states, down to `depth`. These do not count towards `rollouts`.
    """

    gamma: Fraction = 0.9
    width: PositiveInt = 2
    depth: PositiveInt = 8
    success_above: float = 0.01
    min_depth: NonNegativeInt = 3
    rollouts: PositiveInt = 256
    nodes: PositiveInt = 300
    expert: Any = None

    def build(self) -> None:
        super().build()
        if self.expert is not None:
            self._experts = {name_of(game): load_policy(self.expert, game) for game in self.context.games}
            first = next(iter(self._experts.values()))
            self.expert = describe_policy(first, self.expert)  # so that a resumed run has the same checkpoint

    def examples(self, explorer: Explorer, roots: Sequence[Node]) -> list[tuple[Node, dict[str, Any]]]:
        self.grow(explorer, roots)
        if self.expert is not None:
            self._add_experts(explorer, roots)
        found = [pair for root in roots for pair in self._labelled(root)]
        if found:
            examples = [Example(Query.of(*proposal_of(node)), label) for node, label in found]
            self._examples = LabelledQueries(self.scorer, examples)
        return [(node, {"label": label}) for node, label in found]

    def grow(self, explorer: Explorer, roots: Sequence[Node]) -> None:
        queue, left = list(roots), {root.tree: self.rollouts for root in roots}
        while queue:
            starts = []
            for node in queue:
                count = max(min(self.width - len(node.children), left[node.tree]), 0)
                starts += [node] * count
                left[node.tree] -= count
            chains = [node.follow(line) for node, line in zip(starts, explorer.roll_out(starts), strict=True) if line]
            queue = [x for chain in chains for x in self._promising(chain) if not x.ended and _depth(x) < self.depth]

    def _add_experts(self, explorer: Explorer, roots: Sequence[Node]) -> None:
        for expert in self._experts.values():
            forget(expert)
        lines = explorer.demonstrate(roots, [self._experts[name_of(root.line.spec.game)] for root in roots])
        shown = [node for root, line in zip(roots, lines, strict=True) if line for node in root.follow(line)]
        starts = [node for node in shown if not node.ended and _depth(node) < self.depth]
        for node, line in zip(starts, explorer.roll_out(starts), strict=True):
            if line:
                node.follow(line)

    def _promising(self, chain: list[Node]) -> list[Node]:
        whole = len(chain) > 1 and chain[-1].earned > self.success_above and _depth(chain[1]) > self.min_depth
        return chain if whole else chain[:1]

    def _labelled(self, root: Node) -> list[tuple[Node, float]]:
        place = {node: index for index, node in enumerate(root.family())}
        parents = [place[node.parent] if node.parent else -1 for node in place]
        q = backed_up(parents, [node.earned - node.parent.earned if node.parent else 0.0 for node in place], self.gamma)
        acted = [node for node in place if node.decision and node.decision.action is not None]
        kept = Random(next(root.tree.numbers)).sample(acted, self.nodes) if len(acted) > self.nodes else acted
        return list(zip(kept, scaled([q[place[node]] for node in kept]), strict=True))


def backed_up(parents: Sequence[int], rewards: Sequence[float], gamma: float) -> list[float]:
    """Q of each node. A parent comes before its children, and the root's is -1."""
    q, below = list(rewards), dict[int, float]()
    for node in reversed(range(len(q))):
        q[node] += gamma * below.get(node, 0.0)
        below[parents[node]] = max(below.get(parents[node], q[node]), q[node])
    return q


def scaled(values: Sequence[float]) -> list[float]:
    """Min-max scaled from 0 to 1, or all 0 if they are equal."""
    low, high = min(values, default=0.0), max(values, default=0.0)
    return [(value - low) / (high - low) if high > low else 0.0 for value in values]


def _depth(node: Node) -> int:
    return sum(1 for _ in node.path()) - 1
