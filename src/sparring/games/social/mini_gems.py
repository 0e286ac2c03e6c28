"""A general-sum game that is small enough to solve, so that imitation can be judged exactly."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from pydantic import PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core import registry
from sparring.games.array_game import Array, ArrayGame
from sparring.games.base import View
from sparring.games.rng import Seeds
from sparring.games.social.gems import MOVES, named, walked
from sparring.games.tabular_model import TabularModel

_SIDE, _GAMMA = 4, 0.9
# A state is the number of one of these: red's cell, blue's cell, and a bit each for the red, blue and purple gems.
_PARTS = (_SIDE**2, _SIDE**2, 2, 2, 2)
_STATES = np.indices(_PARTS).reshape(len(_PARTS), -1).T
_FEATURES = np.concatenate([np.eye(size)[part] for size, part in zip(_PARTS, _STATES.T, strict=True)], 1)
_WORTH = np.concatenate([np.arange(size) * prod(_PARTS[i + 1 :]) for i, size in enumerate(_PARTS)])  # of each feature
_CELLS = np.stack(np.divmod(_STATES[:, :2], _SIDE), -1)  # [states, agents, 2]
_OWN = np.array([[(0, 1), (2, 0)], [(1, 3), (3, 2)]])  # [agents, bit, 2]
_PURPLE = np.array([[(0, 0), (0, 3)], [(3, 0), (3, 3)]])  # [bit, gems, 2]


class Solution(NamedTuple):
    model: TabularModel
    q: Array  # in units of rationality times reward
    policy: Array


@dataclass(config=registry.STRICT, kw_only=True)
class MiniGems(ArrayGame):
    """Two agents collect gems on a 4x4 grid: their own alone, and purple ones together. Solved exactly.

    `bot:expert` plays the logit quantal response equilibrium at a discount of 0.9. Training logs `normalized_return`
    (0 for uniform play, 1 for the expert) and `expert_kl`, the divergence from the expert in the states that it visits.

    Attributes:
        own_gem, purple: What they pay.
        rationality: The expert's inverse temperature. At 4 the equilibrium is no longer unique.
    """

    name = "mini-gems"
    agents = ("red", "blue")
    moves = MOVES
    scoring = "solo"
    worst_return = 0.0
    hides_nothing = True

    own_gem: PositiveFloat = 1.0
    purple: PositiveFloat = 6.0
    rationality: PositiveFloat = 2.0
    ticks: PositiveInt = 30

    def __post_init__(self) -> None:
        self.rules = (
            f"Red and blue move at once on a 4x4 grid, for {self.ticks} turns. A cell is (row, column), from (0, 0) at "
            f"the top left. Ending a move on the gem of your colour pays you {self.own_gem:g}. If both end a move on "
            f"a purple gem, the same or not, each gets {self.purple:g}. Collected gems move to their other place."
        )
        self.bots = {"expert": {"kind": "sparring.policies.distribution:Stated", "chances": self._expert}}

    def all_states(self) -> Array:
        return np.arange(len(_STATES))

    def initial(self, seeds: Seeds) -> Array:
        return (self.uniforms(seeds, 1)[:, 0] * len(_STATES)).astype(np.int64)

    def advance(self, states: Array, actions: Array, seeds: Seeds) -> tuple[Array, Array, Array]:
        cells, own, purple = _moved(states, actions)
        bits = _STATES[states, 2:] ^ np.concatenate([own, purple], 1)
        after = np.ravel_multi_index((*(cells @ (_SIDE, 1)).T, *bits.T), _PARTS)
        return np.asarray(after), self.own_gem * own + self.purple * purple, np.zeros(len(states), bool)

    def reward_terms(self, states: Array, actions: Array) -> dict[str, Array]:
        _, own, purple = _moved(states, actions)
        return {"own_gem": own, "purple": purple.repeat(2, 1)}

    def features(self, states: Array) -> Array:
        return _FEATURES[states, None].repeat(2, 1)

    def restore(self, features: Array, global_features: Array) -> Array:
        return (features[:, 0] @ _WORTH).astype(np.int64) % len(_STATES)

    def describe(self, state: Array, seat: int) -> str:
        return _described(int(state), seat)

    @property
    def solution(self) -> Solution:
        return _solved(self.own_gem, self.purple, self.rationality)

    def exact_metrics(self, probabilities: Callable[[str, Sequence[View]], Any]) -> dict[str, float]:
        policy = np.array([np.transpose(probabilities(agent, views)) for agent, views in self._views.items()])
        (model, _, expert), (uniform, best, visited) = self.solution, self._yardsticks
        returns, tiny = model.returns(policy, self.ticks), np.finfo(float).tiny
        normalized = float(np.mean((returns - uniform) / (best - uniform)))
        kl = (expert * (np.log(expert.clip(tiny)) - np.log(policy.clip(tiny)))).sum(1) @ visited
        values = {f"value/{agent}": x for agent, x in zip(self.agents, returns.tolist(), strict=True)}
        return {"normalized_return": normalized, "expert_kl": float(kl.mean()), **values, "score": normalized}

    @cached_property
    def _yardsticks(self) -> tuple[Array, Array, Array]:
        """The returns of uniform and of expert play, and the share of its time that the expert is in each state."""
        model, _, expert = self.solution
        uniform, best = (model.returns(x, self.ticks) for x in (np.full_like(expert, 1 / len(MOVES)), expert))
        return uniform, best, model.visits(expert, self.ticks).sum((0, 1)) / self.ticks

    @cached_property
    def _views(self) -> dict[str, list[View]]:
        features = [*map(tuple, _FEATURES.tolist())]
        return {
            agent: [
                View(observation=_described(state, seat), actions=MOVES, rules=self.rules, features=numbers)
                for state, numbers in enumerate(features)
            ]
            for seat, agent in enumerate(self.agents)
        }

    def _expert(self, agent: str, view: View) -> list[float]:
        state = np.dot(view.features, _WORTH)
        return self.solution.policy[self.agents.index(agent), :, int(state)].tolist()


def _moved(states: Array, actions: Array) -> tuple[Array, Array, Array]:
    """The new cells, who collects their own gem, and [episodes, 1] whether the purple ones are collected."""
    cells, bits = walked(_CELLS[states], actions, _SIDE), _STATES[states, 2:]
    on_purple = (cells[:, :, None] == _PURPLE[bits[:, 2], None]).all(-1).any(-1)
    return cells, (cells == _OWN[(0, 1), bits[:, :2]]).all(-1), on_purple.all(1, keepdims=True)


@lru_cache(2 * len(_STATES))
def _described(state: int, seat: int) -> str:
    (own, other), (red, blue, purple) = MiniGems.agents[:: -1 if seat else 1], _STATES[state, 2:]
    return (
        f"You are {own}, at {named(_CELLS[state, [seat]])}; {other} is at {named(_CELLS[state, [1 - seat]])}. Gems: "
        f"red at {named([_OWN[0, red]])}, blue at {named([_OWN[1, blue]])}, purple at {named(_PURPLE[purple])}."
    )


@lru_cache(8)
def _solved(own_gem: float, purple: float, rationality: float) -> Solution:
    model = TabularModel(MiniGems(own_gem=own_gem, purple=purple))
    q = model.solve(rationality * model.rewards, _GAMMA)
    return Solution(model, q, model.soft(q)[0])
