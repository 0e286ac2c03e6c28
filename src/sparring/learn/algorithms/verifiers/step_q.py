from collections.abc import Iterator, Sequence
from functools import partial
from math import inf
from typing import Any, ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, PositiveInt

from sparring.core.seeding import pick
from sparring.learn.algorithms.base import configurable
from sparring.learn.algorithms.common.preferences import accuracy, preference_loss
from sparring.learn.algorithms.verifiers.base import TreeLearner, proposal_of
from sparring.learn.model import backpropagate
from sparring.play.tree_search import Explorer, Node, keep_mean, search, uct
from sparring.policies.base import Trainable
from sparring.steer.likelihood import logprobs, rows_for
from sparring.steer.scorers.log_ratio import LogRatio
from sparring.tables.table import Ints


@configurable
class StepQ(TreeLearner):
    """Trains a `log-ratio` scorer from rewards alone: tree search, a pair of actions at each step, and DPO.

        loss = -log sigmoid(Q(s, better) - Q(s, worse))

    A node's value is the mean return of the rollouts through it. A pair is the best and the worst child of a node.

    Paper: arXiv:2409.09345.
    Follows: the paper where the authors' code departs from it: UCT is the textbook's, and a child that was never
    visited is in no pair. Unlike there, an action that ends the episode counts as visited.

    Attributes:
        iterations: Rollouts in each tree.
        width: The base's tries when a node is expanded.
        exploration: UCT's constant, on the scale of the returns.
        goal: A tree is finished once a rollout has earned this much.
        pairs: From the nodes on the `path` to the best rollout, as in the paper, or from `all`.
        roots: At the `start` of the episode, as in the paper, or `anywhere` along an episode of the base.
    """

    scorer_class: ClassVar = LogRatio

    gradient_steps: PositiveInt = 1
    iterations: PositiveInt = 30
    width: PositiveInt = 5
    exploration: NonNegativeFloat = 2**0.5
    goal: float | None = None
    pairs: Literal["path", "all"] = "path"
    roots: Literal["start", "anywhere"] = "start"

    @property
    def trained_policy(self) -> Trainable:
        return self.scorer.learnt

    def examples(self, explorer: Explorer, roots: Sequence[Node]) -> list[tuple[Node, dict[str, Any]]]:
        roots = _anywhere(explorer, roots) if self.roots == "anywhere" else roots
        best_node, best_return = {root.tree: root for root in roots}, {root.tree: -inf for root in roots}

        def appraise(leaves: Sequence[Node]) -> Iterator[tuple[Node, float]]:
            tried = [x for leaf in leaves for x in leaf.children[:1] + [x for x in leaf.children[1:] if x.ended]]
            tried += [leaf for leaf in leaves if leaf.ended]
            for node, line in zip(tried, explorer.roll_out(tried), strict=True):
                if line:
                    earned = line.earned[node.tree.agent]
                    if earned > best_return[node.tree]:
                        best_node[node.tree], best_return[node.tree] = node, earned
                    yield node, earned

        search(
            explorer,
            roots,
            self.iterations,
            self.width,
            priority=partial(uct, exploration=self.exploration),
            appraise=appraise,
            back_up=keep_mean,
            done=lambda root: self.goal is not None and best_return[root.tree] >= self.goal,
        )
        found = [pair for root in roots for pair in self._pairs(root, best_node[root.tree])]
        self._pairs_of_actions = [[proposal_of(node) for node in pair] for pair in found]
        return [(a, {"rejected": proposal_of(b).action, "advantage": a.value - b.value}) for a, b in found]

    def backward(self, examples: Ints) -> dict[str, float]:
        """A pair may span micro-batches. So one pass finds the scores, and another backpropagates their gradient."""
        actions, scorer = [action for index in examples for action in self._pairs_of_actions[index]], self.scorer
        own = torch.from_numpy(logprobs(scorer.learnt, actions)).requires_grad_()
        better, worse = (scorer.beta * (own - torch.from_numpy(logprobs(scorer.frozen, actions)))).view(-1, 2).T
        loss = preference_loss(better, worse)
        (grad_outputs,) = torch.autograd.grad(loss, own)
        steps, owner = rows_for(scorer.learnt, actions)
        backpropagate(self.model, steps, grad_outputs[owner])
        return {"loss": loss.item(), "accuracy": accuracy(better, worse)}

    def _pairs(self, root: Node, best: Node) -> list[tuple[Node, Node]]:
        if self.pairs == "path":
            return preference_pairs([*best.path()][:0:-1])
        return preference_pairs(root.family())


def preference_pairs(parents: Sequence[Node]) -> list[tuple[Node, Node]]:
    """Each parent's best and worst visited child, the first of equals, unless those are the same."""
    pairs = []
    for parent in parents:
        visited = [child for child in parent.children if child.visits]
        if visited:
            pairs.append((max(visited, key=lambda child: child.value), min(visited, key=lambda child: child.value)))
    return [(better, worse) for better, worse in pairs if better is not worse]


def _anywhere(explorer: Explorer, roots: Sequence[Node]) -> list[Node]:
    """For each root, a new one at a random decision of its agent along a rollout."""
    moved = []
    for root, line in zip(roots, explorer.roll_out(roots), strict=True):
        turns = [row["turn"] for row in line.rows if row["agent"] == root.tree.agent] if line else []
        if line and turns:
            moved.append(Node(root.tree, line, turns[pick([1] * len(turns), next(root.tree.numbers))]))
    return moved
