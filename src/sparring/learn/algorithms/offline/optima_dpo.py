from collections.abc import Iterator, Sequence
from functools import partial
from math import ceil
from statistics import fmean
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from sparring.credit.episode.optima import Optima
from sparring.credit.tokens import as_lists, token_counts
from sparring.learn.algorithms.base import Metrics, configurable
from sparring.learn.algorithms.offline.dpo import DPO, Pairs
from sparring.learn.algorithms.verifiers.step_q import preference_pairs
from sparring.play.episode import Episode
from sparring.play.replay import check_repeatable
from sparring.play.runner import report_failures
from sparring.play.tabulation import NO_STEPS
from sparring.play.tree_search import Explorer, Node, back_propagate, keep_mean, search, uct
from sparring.policies.wrappers import spent
from sparring.tables import Steps, sum_by


@configurable
class OptimaDPO(DPO):
    """Optima's DPO: a policy finds its own preference pairs by tree search, and prefers the right and short turn.

    Each of an update's `episodes` grows a tree, in which the policy's agents take turns to be the one that searches. A
    node's value is the mean R of the rollouts through it, with R as in the estimator `optima` and the tree as the
    group. A node gives the pair of its best and its worst child, and `dpo` learns from those.

    Paper: arXiv:2410.08115.
    Follows: the authors' code with its HotpotQA settings, which we did not run. Unlike there, the node to expand is
    picked by UCT on the game's return, a tree branches at one agent's turns, and the reference never moves.

    Attributes:
        iterations, width: Expansions of each tree, and the tries in each. Every different action is rolled out.
        exploration: UCT's constant, on the scale of the returns.
        min_value, min_gap: A pair's better side must have a value above the first, and a lead above the second.
        keep: The share of those pairs, rounded up, whose better sides have the highest values.
        token_coef, fluency_coef, min_loss: As in `optima`.
    """

    data_use: ClassVar = "none"
    data_parallel: ClassVar = False

    gradient_steps: PositiveInt = 1
    batch_size: NonNegativeInt = 0
    imitation_coef: NonNegativeFloat = 1.0
    iterations: PositiveInt = 8
    width: Annotated[int, Field(ge=2)] = 3
    exploration: NonNegativeFloat = 2**0.5
    min_value: float = 0.4
    min_gap: NonNegativeFloat = 0.2
    keep: Annotated[float, Field(gt=0, le=1)] = 0.5
    token_coef: NonNegativeFloat = Optima.token_coef
    fluency_coef: NonNegativeFloat = Optima.fluency_coef
    min_loss: PositiveFloat = Optima.min_loss

    def build(self) -> None:
        for game in self.context.games:
            check_repeatable(game)
        self._reward = Optima(
            token_coef=self.token_coef, fluency_coef=self.fluency_coef, min_loss=self.min_loss
        ).rewards
        super().build()

    def credit(self, steps: Steps, others: Steps | None = None) -> Steps:
        """Grow this update's trees, and return a row for each side of the pairs that they give."""
        assert self.context.weights
        with self.context.weights.sampling():
            roots, rollouts = self._search()
        self._revalue(roots, rollouts)
        pairs = self.kept([pair for root in roots for pair in preference_pairs(root.family())])
        self._searched = {"pairs": len(pairs), **spent(columns for root in roots for columns in root.tree.calls)}
        if rollouts:
            self._searched["rollout_return"] = fmean(line.returns[node.tree.agent] for node, line in rollouts.items())
        rows = [_side(number, node) for number, node in enumerate(node for pair in pairs for node in pair)]
        return Steps(rows or NO_STEPS)

    def learn(self, steps: Steps) -> Metrics:
        if not len(steps):
            return self._searched
        self._pairs = Pairs(steps, steps["episode"])
        self._count = self._pairs.count
        return self._searched | super().learn(steps)

    def kept(self, pairs: Sequence[tuple[Node, Node]]) -> list[tuple[Node, Node]]:
        clear = [(a, b) for a, b in pairs if a.value > self.min_value and a.value - b.value > self.min_gap]
        return sorted(clear, key=lambda pair: -pair[0].value)[: ceil(round(self.keep * len(clear), 9))]

    def _search(self) -> tuple[list[Node], dict[Node, Episode]]:
        """The trees, and the rollout from each of their other nodes."""
        specs, explorer = self.context.specs(self.updates), Explorer(self.context.rollout_config)
        own = [[agent for agent, (_, policy) in spec.policies.items() if policy is self.policy] for spec in specs]
        agents = [x[spec.episode // len(self.context.games) % len(x)] for spec, x in zip(specs, own, strict=True)]
        roots, rollouts = explorer.plant(specs, agents), dict[Node, Episode]()
        report_failures([root.line for root in roots if root.line.failed], len(roots))
        roots = [root for root in roots if not root.ended]

        def appraise(leaves: Sequence[Node]) -> Iterator[tuple[Node, float]]:
            tried = [node for leaf in leaves for node in ([leaf] if leaf.ended else leaf.children)]
            for node, line in zip(tried, explorer.roll_out(tried), strict=True):
                if line and node.tree.agent in line.latest:  # which it is not if its context was full at once
                    rollouts[node] = line
                    yield node, line.earned[node.tree.agent]

        priority = partial(uct, exploration=self.exploration)
        search(explorer, roots, self.iterations, self.width, priority=priority, appraise=appraise, back_up=keep_mean)
        return roots, rollouts

    def _revalue(self, roots: Sequence[Node], rollouts: dict[Node, Episode]) -> None:
        """R needs the longest rollout of a tree, so it can replace the returns only once that is grown."""
        if not rollouts:
            return
        rows = [
            _row(line, turn) | {"episode": number, "reward": row["reward"] * (row["agent"] == node.tree.agent)}
            for number, (node, line) in enumerate(rollouts.items())
            for turn, row in enumerate(line.rows)
            if line.spec.policy_of(row["agent"]) is self.policy
        ]
        steps = Steps(rows)
        scores = as_lists(self._reference(steps).numpy(), token_counts(steps))
        rewards = self._reward(steps.without("agent").with_columns({"ref_token_logprobs": scores}))
        for node in (node for root in roots for node in root.family()):
            node.visits, node.value = 0, 0.0
        values = np.round(sum_by(steps["episode"], rewards), 9).tolist()  # so that no rounding passes a threshold
        back_propagate(zip(rollouts, values, strict=True), keep_mean)


def _row(line: Episode, turn: int) -> dict[str, Any]:
    """With all that any policy needs to score it."""
    view = line.asked[turn].view
    return {**line.rows[turn], "features": view.features or None, "legal": view.actions, **line.columns[turn]}


def _side(number: int, node: Node) -> dict[str, Any]:
    """The decision that led to a node, as an episode whose reward is the node's value."""
    assert node.parent
    turns = range(node.parent.turn, len(node.line.rows))
    row = _row(node.line, next(turn for turn in turns if node.line.rows[turn]["agent"] == node.tree.agent))
    pair, rejected = divmod(number, 2)
    return row | {"group": pair, "episode": number, "pair": pair, "preferred": not rejected, "reward": node.value}
