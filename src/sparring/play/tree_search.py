"""Tree search over episodes. A branch replays its episode up to a point, so no game has to be copied.

Many trees grow side by side, and each policy gets their requests in one batch.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, zip_longest
from math import inf, log, sqrt
from typing import Any

from sparring.core.seeding import derive
from sparring.play.config import EpisodeSpec, RolloutConfig
from sparring.play.episode import PAUSED, Episode
from sparring.play.runner import play_out
from sparring.policies import Decision, Policy, Request
from sparring.policies.wrappers import distinct, propose, usable


@dataclass(eq=False)
class Tree:
    """A search tree over one agent's decisions. The other agents and chance are part of what follows an action.

    Attributes:
        numbers: For its branches. They, and not the other trees, decide its seeds.
        calls: The columns of every decision that was made for it, by any agent.
        errors: Why branches were lost.
    """

    agent: str
    numbers: Iterator[int]
    calls: list[Mapping[str, Any]] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, agent: str, spec: EpisodeSpec) -> "Tree":
        return cls(agent, (derive(spec.group_seed, spec.episode, agent, branch) for branch in count()))


@dataclass(eq=False)
class Node:
    """The point of `line` before the row `turn`, at which the tree's agent is to act, or the end of that line.

    Attributes:
        decision: What led here from the parent.
        visits, value: For a search to keep.
    """

    tree: Tree
    line: Episode
    turn: int
    parent: "Node | None" = None
    decision: Decision | None = None
    children: list["Node"] = field(default_factory=list)
    visits: int = 0
    value: float = 0.0

    @property
    def ended(self) -> bool:
        return self.turn >= len(self.line.rows) and self.line.outcome != PAUSED

    @property
    def request(self) -> Request:
        """The agent's request here. Its `branch` is left out, as the line has moved on or was closed."""
        asked = self.line.asked[self.turn : self.turn + 1] or self.line.requests()
        return next(replace(request, branch=None) for request in asked if request.agent == self.tree.agent)

    @property
    def earned(self) -> float:
        """The rewards of the tree's agent up to here."""
        agent, rows = self.tree.agent, self.line.rows
        if self.turn >= len(rows):
            return self.line.earned[agent]
        return sum(row["reward"] for row in rows[: self.turn] if row["agent"] == agent)

    def path(self) -> Iterator["Node"]:
        """The nodes from here up to the root."""
        yield self
        if self.parent:
            yield from self.parent.path()

    def family(self) -> list["Node"]:
        """It and all below it, breadth first."""
        nodes = [self]
        for node in nodes:
            nodes += node.children
        return nodes

    def follow(self, line: Episode) -> list["Node"]:
        """Keep a line that was rolled out from here as a chain of nodes, and return those."""
        turns = [row["turn"] for row in line.rows[self.turn :] if row["agent"] == self.tree.agent]
        chain = [self]
        for made, turn in zip(turns, [*turns[1:], len(line.rows)], strict=False):
            decision = Decision(line.rows[made]["action"], columns=line.columns[made], memory=line.memories[made])
            chain.append(chain[-1].add(line, turn, decision))
        return chain[1:]

    def add(self, line: Episode, turn: int, decision: Decision) -> "Node":
        self.children.append(Node(self.tree, line, turn, self, decision))
        return self.children[-1]


class Explorer:
    """Plays the branches. One that fails is left out, and costs nothing else."""

    def __init__(self, rollout_config: RolloutConfig) -> None:
        self._rollout_config = rollout_config

    def plant(self, specs: Sequence[EpisodeSpec], agents: Sequence[str]) -> list[Node]:
        """A root for each, at that agent's first decision. Its line may have failed or ended before that."""
        trees = [Tree.of(agent, spec) for spec, agent in zip(specs, agents, strict=True)]
        paused = [spec._replace(traced=True, pause=(tree.agent, 0)) for spec, tree in zip(specs, trees, strict=True)]
        return [Node(tree, line, len(line.rows)) for tree, line in zip(trees, self._play(trees, paused), strict=True)]

    def expand(self, nodes: Sequence[Node], n: int) -> list[list[Node]]:
        """Give each a child for every different action among n tries of its policy. Returns the new children."""
        requests = [replace(node.request, seed=next(node.tree.numbers)) for node in nodes]
        policies, actions = [node.line.spec.policy_of(node.tree.agent) for node in nodes], []
        for node, request, tries in zip(nodes, requests, propose(policies, requests, n), strict=True):
            node.tree.calls += [decision.columns for decision in tries]
            actions += [(node, decision) for decision in distinct(usable(tries, request.view))]
        before = [len(node.children) for node in nodes]
        self.make(actions)
        return [node.children[start:] for node, start in zip(nodes, before, strict=True)]

    def make(self, actions: Sequence[tuple[Node, Decision]]) -> list[Node | None]:
        """For each a child at the agent's next decision, or at the end."""
        specs = []
        for node, decision in actions:
            spec, agent = node.line.fork(node.turn, next(node.tree.numbers)), node.tree.agent
            opening = [*spec.opening, (agent, node.request.view.observation, decision)]
            specs.append(spec._replace(opening=opening, pause=(agent, len(opening))))
        lines = zip(actions, self._play([node.tree for node, _ in actions], specs), strict=True)
        return [None if line.failed else node.add(line, len(line.rows), decision) for (node, decision), line in lines]

    def roll_out(self, nodes: Sequence[Node], rows: Sequence[int] = ()) -> list[Episode | None]:
        """For each, a new line from there to the end, or to the agent's first decision after so many more `rows`."""
        trees, specs = [], []
        for node, more in zip_longest(nodes, rows):
            if not node.ended:
                pause = (node.tree.agent, node.turn + more) if more else None
                specs.append(node.line.fork(node.turn, next(node.tree.numbers))._replace(pause=pause))
                trees.append(node.tree)
        played = iter(self._play(trees, specs))
        lines = [node.line if node.ended else next(played) for node in nodes]
        return [None if line.failed else line for line in lines]

    def demonstrate(self, nodes: Sequence[Node], experts: Sequence[Policy]) -> list[Episode | None]:
        """For each, a line to the end in which its expert acts for the tree's agent.

        A branch from that line is played by the usual policy again, which cannot use what the expert remembers.
        """
        specs = []
        for node, expert in zip(nodes, experts, strict=True):
            spec, agent = node.line.fork(node.turn, next(node.tree.numbers)), node.tree.agent
            specs.append(spec._replace(policies={**spec.policies, agent: (spec.label_of(agent), expert)}))
        lines = self._play([node.tree for node in nodes], specs)
        for node, line in zip(nodes, lines, strict=True):
            line.spec = line.spec._replace(policies=node.line.spec.policies)
            for turn, row in enumerate(line.rows):
                if row["agent"] == node.tree.agent:
                    line.memories[turn] = None
        return [None if line.failed else line for line in lines]

    def _play(self, trees: Sequence[Tree], specs: Sequence[EpisodeSpec]) -> list[Episode]:
        lines = play_out(specs, self._rollout_config, forkable=True)
        for tree, line in zip(trees, lines, strict=True):
            tree.calls += line.columns[len(line.spec.opening) :]
            if line.failed:
                tree.errors.append(line.reason or "An outage.")
        return lines


def search(
    explorer: Explorer,
    roots: Sequence[Node],
    iterations: int,
    n: int,
    *,
    priority: Callable[[Node], float],
    appraise: Callable[[Sequence[Node]], Iterable[tuple[Node, float]]],
    back_up: Callable[[Node, float], None],
    done: Callable[[Node], bool] = lambda root: False,
) -> None:
    """Select a leaf in each tree, expand it, and back up what `appraise` makes of those leaves or their children."""
    for _ in range(iterations):
        leaves = [_descend(root, priority) for root in roots if not done(root)]
        explorer.expand([leaf for leaf in leaves if not leaf.ended], n)
        back_propagate(appraise(leaves), back_up)


def back_propagate(values: Iterable[tuple[Node, float]], back_up: Callable[[Node, float], None]) -> None:
    for found, value in values:
        for node in found.path():
            node.visits += 1
            back_up(node, value)


def uct(node: Node, exploration: float) -> float:
    """The upper confidence bound for trees (UCT). A node that has had no visit comes first."""
    assert node.parent
    return node.value + exploration * sqrt(log(node.parent.visits) / node.visits) if node.visits else inf


def keep_mean(node: Node, value: float) -> None:
    node.value += (value - node.value) / node.visits


def _descend(node: Node, priority: Callable[[Node], float]) -> Node:
    while node.children:
        node = max(node.children, key=priority)
    return node
