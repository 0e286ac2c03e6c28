"""Tree search at test time over the actions that a base policy proposes."""

from collections.abc import Iterator, Mapping, Sequence
from math import inf, log, sqrt
from statistics import fmean

from pydantic import NonNegativeFloat, PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.play.episode import Episode
from sparring.play.tree_search import Node, Tree, back_propagate, search
from sparring.policies import Decision
from sparring.policies.wrappers import distinct, propose, usable
from sparring.steer.scorer import Ballot, ScorerInfo
from sparring.steer.searching import Planned, Search, Searching


@dataclass(kw_only=True, eq=False, config=STRICT)
class TreeSearch(Searching):
    """Agent Alpha: grows a tree of the different actions that a `base` proposes, and backs up the best values.

        Q = max(Q, new value),  select by Q + exploration * sqrt(ln(parent's visits + 1) / (visits + 1))

    A new node is worth the reward so far plus the scorer's `values`, with all siblings in one call. `scores` hold only
    among siblings, so with a scorer that has no more, or with none, a node is worth the return of one rollout of the
    base, and the scores decide between equals.

    Paper: arXiv:2602.02995.
    Follows: our own reading of a summary of the paper. The bonus is ours, and the base is not told of the branches that
    failed.

    Attributes:
        n: The tries of the base at each node.
        iterations: The most nodes that are expanded in each world.
        worlds: It grows a tree in each of so many redraws of hidden things and chance, all with the same first actions,
            and takes the one with the best mean Q. 1 is enough for a game of one agent that has neither.
    """

    n: PositiveInt = 5
    iterations: PositiveInt = 20
    exploration: NonNegativeFloat = 1.0
    worlds: PositiveInt = 4

    def search(self, searches: Sequence[Search]) -> None:
        self.plant(searches, self.worlds)
        choices = dict(self._first_actions([x for x in searches if x.roots]))
        owners = {root.tree: x for x in choices for root in x.roots}
        self.explorer.make([(root, action) for x, actions in choices.items() for root in x.roots for action in actions])
        roots, rollouts = [root for x in choices for root in x.roots if root.children], dict[Node, Episode]()

        def appraise(leaves: Sequence[Node]) -> list[tuple[Node, float]]:
            return [*self._judged(leaves, owners, rollouts).items()]

        back_propagate(appraise(roots), keep_max)
        search(
            self.explorer,
            roots,
            self.iterations - 1,
            self.n,
            priority=lambda node: -inf if _exhausted(node) else alpha_uct(node, self.exploration),
            appraise=appraise,
            back_up=keep_max,
            done=_exhausted,
        )
        for x in choices:
            self._choose(x, rollouts)

    def _first_actions(self, searches: Sequence[Search]) -> Iterator[tuple[Search, list[Decision]]]:
        """One set serves all worlds, as they look the same. A lone action needs no search."""
        tries = propose([self.policy] * len(searches), [x.request for x in searches], self.n)
        for x, own in zip(searches, tries, strict=True):
            x.roots[0].tree.calls += [decision.columns for decision in own]
            actions = distinct(usable(own, x.request.view))
            if len(actions) > 1:
                yield x, actions
            else:
                x.route = [Planned(x.request.view, actions[0])]

    def _judged(
        self, parents: Sequence[Node], owners: Mapping[Tree, Search], rollouts: dict[Node, Episode]
    ) -> dict[Node, float]:
        """What their children are worth. One whose rollout fails is dropped."""
        if ScorerInfo(self.scorer).values:
            return self.worth([(owners[node.tree], child) for node in parents for child in node.children])
        if self.scorer is not None:
            self._rank([node for node in parents if len(node.children) > 1], owners)
        children = [child for node in parents for child in node.children]
        rollouts |= {x: line for x, line in zip(children, self.explorer.roll_out(children), strict=True) if line}
        for node in parents:
            node.children = [child for child in node.children if child in rollouts]
        return {child: rollouts[child].earned[child.tree.agent] for child in children if child in rollouts}

    def _rank(self, parents: Sequence[Node], owners: Mapping[Tree, Search]) -> None:
        """Put the best children first, as the first of equals is taken."""
        ballots = [Ballot(node.request, [x.decision for x in node.children if x.decision]) for node in parents]
        for node, scores in zip(parents, self.scored(ballots), strict=True):
            node.children.sort(key=dict(zip(node.children, scores, strict=True)).__getitem__, reverse=True)
            owners[node.tree].scorer_calls += len(scores)

    def _choose(self, found: Search, rollouts: Mapping[Node, Episode]) -> None:
        by_action: dict[int, list[Node]] = {}
        for child in (child for root in found.roots for child in root.children):
            by_action.setdefault(id(child.decision), []).append(child)
        if not by_action:
            return
        best = max(by_action.values(), key=lambda children: fmean(child.value for child in children))[0]
        found.take(_best_ending(best, rollouts) if self.worlds == 1 else best)


def _exhausted(node: Node) -> bool:
    return all(map(_exhausted, node.children)) if node.children else node.ended


def _best_ending(first: Node, rollouts: Mapping[Node, Episode]) -> Node:
    """The end of a whole line that gives this node its value, if it has one. The next search might not find it."""
    for node in first.family():
        line = node.line if node.ended else rollouts.get(node)
        if line and line.earned[node.tree.agent] >= first.value:
            return [node, *node.follow(line)][-1]
    return first


def alpha_uct(node: Node, exploration: float) -> float:
    assert node.parent
    return node.value + exploration * sqrt(log(node.parent.visits + 1) / (node.visits + 1))


def keep_max(node: Node, value: float) -> None:
    node.value = value if node.visits == 1 else max(node.value, value)
