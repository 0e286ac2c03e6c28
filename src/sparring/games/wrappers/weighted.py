"""Vector rewards: a game whose reward has several parts, under weights that each episode draws."""

from collections.abc import Callable, Sequence
from itertools import combinations_with_replacement, compress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.errors import SparringError
from sparring.core.registry import STRICT
from sparring.games import ArrayGame, GameWrapper, View

Array = NDArray[Any]
_HOOKS, _GRID = ("reward_terms", "restore"), 10


@dataclass(eq=False, config=STRICT)
class Weighted(ArrayGame, GameWrapper):
    """An array game in which each episode draws weights for the parts of the reward, and shows them as features.

        an agent's reward = its weights . its parts

    Evaluation plays a grid of weights, and its `score` is the mean return. The agents' mean of each part makes a point
    for each weight. It logs the points that no other dominates as `front/NUMBER/PART`, and their `hypervolume`.

    Attributes:
        base: An `ArrayGame` with `moves`. Its `reward_terms` are the parts, and through its `restore` a learner finds
            them again from the rows. `mini-gems` is one.
        weights: Equally likely choices, which are also the grid. Each has a weight for each part, or such a list for
            each agent. By default weights are uniform over those that are positive and sum to 1.
        per_agent: In that default, each agent draws its own. So it does on the grid.
        pooled: Every agent sees the features and weights of all, in the agents' order.
        grid: The default grid has the weights that are multiples of 1 / `grid`.
        episodes: For each point of the grid.
        reference: The hypervolume is measured from this return in each part.
        worst_return: What a forfeit ends on. By default the base's, so set it if some weights can pay less.
    """

    base: Any
    weights: tuple[tuple[float, ...] | tuple[tuple[float, ...], ...], ...] = ()
    per_agent: bool = False
    pooled: bool = False
    grid: PositiveInt = _GRID
    episodes: PositiveInt = 8
    reference: float = 0.0
    worst_return: float | None = None
    scoring = "solo"

    def __post_init__(self) -> None:
        super().__post_init__()
        game = self.game
        if not (isinstance(game, ArrayGame) and game.moves and all(hasattr(game, x) for x in _HOOKS)):
            raise SparringError(f"weighted needs an ArrayGame with `moves`, {' and '.join(_HOOKS)}, as mini-gems is.")
        self.agents, self.moves, self.ticks = game.agents, game.moves, game.ticks
        self.worst_return = game.worst_return if self.worst_return is None else self.worst_return
        start = np.asarray(game.initial(np.zeros(1, np.uint64)))
        self.parts = tuple(self.game.reward_terms(start, game.legal(start).argmax(-1)))
        self._shape = shape = len(self.agents), len(self.parts)
        if any(np.shape(np.array(x, object)) not in (shape, shape[1:]) for x in self.weights):
            raise SparringError(f"Give `weights` for {', '.join(self.parts)}: one list, or one for each agent.")
        if self.weights and (self.per_agent or self.grid != _GRID):
            raise SparringError("`per_agent` and `grid` are for drawn weights. Leave them out, or else `weights`.")
        self._choices = np.array([np.broadcast_to(x, shape) for x in self.weights]).reshape(-1, *shape)
        self.same_weights = not self.per_agent and bool((self._choices == self._choices[:, :1]).all())
        chosen = f" by {np.round(self._choices[:, 0] if self.same_weights else self._choices, 3).tolist()}"
        self.name = f"{self.base_name} weighted{chosen if self.weights else ''}"
        self.rules = f"{game.rules} But you are paid the weighted sum of {', '.join(self.parts)}.".strip()

    def initial(self, seeds: Array) -> Array:
        return _packed(self.game.initial(seeds), self._drawn(~seeds))  # the base draws from the seeds themselves

    def advance(self, states: Array, actions: Array, seeds: Array) -> tuple[Array, Array, Array]:
        rewards = (states["weights"] * self._terms(states["base"], actions)).sum(-1)
        after, _, ended = self.game.advance(states["base"], actions, seeds)
        return _packed(after, states["weights"]), rewards, ended

    def features(self, states: Array) -> Array:
        own = np.concatenate([self.game.features(states["base"]), states["weights"]], -1)
        return own.reshape(len(own), 1, -1).repeat(len(self.agents), 1) if self.pooled else own

    def legal(self, states: Array) -> Array:
        return self.game.legal(states["base"])

    def global_features(self, states: Array) -> Array:
        whole = self.game.global_features(states["base"])
        return np.column_stack([whole, states["weights"].reshape(len(states), -1)]) if whole.size else whole

    def describe(self, state: Array, seat: int) -> str:
        seats = range(len(self.agents)) if self.pooled else ()
        own, *team = (
            f"{self.game.describe(state['base'], i)} Weights: {state['weights'][i].round(3).tolist()}."
            for i in (seat, *seats)
        )
        return "\n".join([own, *(f"{self.agents[i]} sees: {team[i]}" for i in seats if i != seat)])

    def parts_of(self, features: Array, global_features: Array, actions: Array) -> tuple[Array, Array]:
        """The [steps, agents, parts] weights and parts of the reward, from the rows of joint steps."""
        own = features[:, 0].reshape(*actions.shape, -1) if self.pooled else features
        seen, weights = np.split(own, [-len(self.parts)], -1)
        states = self.game.restore(seen, global_features[:, 0, : self.game.layout.global_width])
        return weights, self._terms(np.asarray(states), actions)

    def exact_metrics(self, probabilities: Callable[[str, Sequence[View]], Any]) -> dict[str, float]:
        weights = self._grid()
        returns = self._played(weights.repeat(self.episodes, 0), probabilities)
        returns = returns.reshape(len(weights), -1, *self._shape).mean(1)
        front = undominated(returns.mean(1))
        metrics = {
            f"front/{i}/{name}": x
            for i, row in enumerate(front.tolist())
            for name, x in zip(self.parts, row, strict=True)
        }
        score = float((weights * returns).sum(-1).mean())
        return {"score": score, "hypervolume": hypervolume(front - self.reference), **metrics}

    def _terms(self, states: Array, actions: Array) -> Array:
        terms = self.game.reward_terms(states, actions)
        return np.stack([terms[name] for name in self.parts], -1).astype(float)

    def _drawn(self, seeds: Array) -> Array:
        if self.weights:
            return self._choices[(self.uniforms(seeds, 1)[:, 0] * len(self.weights)).astype(int)]
        gaps = np.log(self.uniforms(seeds, self._shape[0] * self._shape[1])).reshape(-1, *self._shape)
        gaps = gaps if self.per_agent else gaps[:, :1].repeat(len(self.agents), 1)
        return gaps / gaps.sum(-1, keepdims=True)  # exponential draws over their sum are uniform on the simplex

    def _grid(self) -> Array:
        if self.weights:
            return self._choices
        points = np.array([*map(sum, combinations_with_replacement(np.eye(len(self.parts)), self.grid))]) / self.grid
        weights = points[:, None].repeat(len(self.agents), 1)
        if self.per_agent:
            weights = np.stack([np.random.default_rng(seat).permutation(points) for seat in range(len(self.agents))], 1)
        return weights

    def _played(self, weights: Array, probabilities: Callable[[str, Sequence[View]], Any]) -> Array:
        """[episodes, agents, parts]: the returns of one episode for each of these weights."""
        rng, returns, playing = np.random.default_rng(0), np.zeros(weights.shape), np.arange(len(weights))
        states = _packed(self.game.initial(playing.astype(np.uint64) % self.episodes), weights)
        for _ in range(self.ticks):
            features, legal = self.features(states), self.legal(states)
            chances = np.zeros(legal.shape)
            for seat, agent in enumerate(self.agents):
                views = [
                    View(
                        observation=self.describe(state, seat),
                        actions=[*compress(self.moves, own)],
                        rules=self.rules,
                        features=x,
                    )
                    for state, own, x in zip(states, legal[:, seat], features[:, seat], strict=True)
                ]
                chances[:, seat][legal[:, seat]] = np.concatenate(probabilities(agent, views))
            actions = (chances / rng.exponential(size=legal.shape)).argmax(-1)  # a draw from the chances
            returns[playing] += self._terms(states["base"], actions)
            states, _, ended = self.advance(states, actions, rng.integers(2**63, size=len(states), dtype=np.uint64))
            states, playing = states[np.logical_not(ended)], playing[np.logical_not(ended)]
            if not len(playing):
                break
        return returns


def _packed(base: Array, weights: Array) -> Array:
    """States as records, so that the base's keep their own type and shape."""
    base = np.asarray(base)
    states = np.empty(len(base), [("base", base.dtype, base.shape[1:]), ("weights", float, weights.shape[1:])])
    states["base"], states["weights"] = base, weights
    return states


def undominated(points: Array) -> Array:
    """The distinct rows that no other matches or beats in every column."""
    points = np.unique(points.round(9), axis=0)
    return points[(points[:, None] <= points).all(-1).sum(1) == 1]


def hypervolume(points: Array) -> float:
    """The volume above 0 that the points dominate, summed in slices of the last axis."""
    if points.shape[1] == 1:
        return float(points.max(initial=0))
    points = points[np.argsort(points[:, -1])].clip(0)
    depths = np.diff(points[:, -1], prepend=0)
    return float(sum(depth * hypervolume(undominated(points[i:, :-1])) for i, depth in enumerate(depths) if depth))
