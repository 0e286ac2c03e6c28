"""The gem game of the MAMQL paper, and a version that is small enough to solve, so that imitation is judged exactly.

A cell of a grid is (row, column), and row 0 is at the top.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from scipy.special import softmax

from sparring.core import registry
from sparring.games.array_game import Array, ArrayGame
from sparring.games.base import View
from sparring.games.rng import Seeds
from sparring.games.tabular_model import TabularModel

_ACTIONS = ("up", "right", "down", "left", "stay")
_STEPS = np.array([(-1, 0), (0, 1), (1, 0), (0, -1), (0, 0)])

_PAYS, _GOAL, _BOT_RATIONALITY = 6.0, 7, 3.0
# A state of `Gems` is 12 pairs: the cells of red and blue, of 3 gems of each colour, and (collected, 0).
_AGENTS, _GEMS, _COLOURED, _PURPLE, _COUNT = slice(2), slice(2, 11), slice(2, 8), slice(8, 11), 11

_SIDE, _GAMMA = 4, 0.9
# A state of `MiniGems` numbers one of these: red's cell, blue's cell, and a bit each for the red, blue and purple gems.
_PARTS = (_SIDE**2, _SIDE**2, 2, 2, 2)
_STATES = np.indices(_PARTS).reshape(len(_PARTS), -1).T
_FEATURES = np.concatenate([np.eye(size)[part] for size, part in zip(_PARTS, _STATES.T, strict=True)], 1)
_WORTH = np.concatenate([np.arange(size) * prod(_PARTS[i + 1 :]) for i, size in enumerate(_PARTS)])  # of each feature
_CELLS = np.stack(np.divmod(_STATES[:, :2], _SIDE), -1)  # [states, agents, 2]
_OWN_CELLS = np.array([[(0, 1), (2, 0)], [(1, 3), (3, 2)]])  # [agents, bit, 2]
_PURPLE_CELLS = np.array([[(0, 0), (0, 3)], [(3, 0), (3, 3)]])  # [bit, gems, 2]


def _walked(cells: Array, actions: Array, size: int) -> Array:
    """The cells that these actions lead to. A wall blocks an action."""
    return np.minimum(np.maximum(cells + _STEPS[actions], 0), size - 1)


def _in_words(seat: int, cells: Array, gems: Sequence[Array]) -> str:
    """An observation, from the two agents' cells and those of the red, the blue and the purple gems."""
    places = [cells[[seat]], cells[[1 - seat]], *gems]
    own, other, red, blue, purple = (" and ".join(f"({row}, {column})" for row, column in x.tolist()) for x in places)
    you, them = _GemGame.agents[seat], _GemGame.agents[1 - seat]
    return f"You are {you}, at {own}; {them} is at {other}. Gems: red at {red}, blue at {blue}, purple at {purple}."


class _GemGame(ArrayGame):
    agents = ("red", "blue")
    moves = _ACTIONS
    scoring = "solo"
    worst_return = 0.0


@dataclass(config=registry.STRICT, kw_only=True)
class Gems(_GemGame):
    """Two agents collect gems on a 15x15 grid: their own alone, and purple ones together.

    The rules follow the code of arXiv:2503.04679, where the count of collected gems is not seen either. In place of
    its five planes, which need convolutions, the features are an agent's cell, the offsets to the other agent and to
    its own, the other's and the purple gems (each nearest first), and the signs of those offsets.

    `bot:collector` walks, with some noise, to the nearest purple gem, and takes its own on the way if it has time.

    Attributes:
        size: The side of the grid.
    """

    name = "gems"
    size: int = Field(15, ge=2)
    ticks: PositiveInt = 45

    def __post_init__(self) -> None:
        self.rules = (
            f"Red and blue move at once on a {self.size}x{self.size} grid. A cell is (row, column), from (0, 0) at the "
            "top left. Ending a move on a gem of your colour pays you 1. If both begin or end a move on a purple gem, "
            f"the same or not, each gets {_PAYS:g}. A collected gem reappears at random. The game ends once {_GOAL} "
            f"gems have been collected, or after {self.ticks} turns."
        )
        self.bots = {"collector": {"kind": "sparring.policies.distribution:Stated", "chances": self._collector}}

    def initial(self, seeds: Seeds) -> Array:
        states = self._cells(seeds, _COUNT + 1, first=0)
        states[:, _COUNT] = 0
        return states

    def advance(self, states: Array, actions: Array, seeds: Seeds) -> tuple[Array, Array, Array]:
        after, cells = states.copy(), _walked(states[:, _AGENTS], actions, self.size)
        own = (cells[:, :, None] == states[:, _COLOURED].reshape(-1, 2, 3, 2)).all(-1)  # [episodes, agents, gems]
        was, now = ((x[:, :, None] == states[:, None, _PURPLE]).all(-1) for x in (states[:, _AGENTS], cells))
        touched = np.where(now.any(-1, keepdims=True), now, was)
        together = touched.any(-1).all(-1, keepdims=True)
        used = touched & (touched.cumsum(-1) == 1)  # one gem for each agent, even where several share a cell
        collected = np.concatenate([own.reshape(-1, 6), used.any(1) & together], 1)
        after[:, _AGENTS] = cells
        after[:, _GEMS] = np.where(collected[..., None], self._cells(seeds, 9, first=1), states[:, _GEMS])
        after[:, _COUNT, 0] += collected.sum(1)
        return after, own.any(-1) + _PAYS * together, after[:, _COUNT, 0] >= _GOAL

    def features(self, states: Array) -> Array:
        cells, gems = states[:, _AGENTS], states[:, _GEMS].reshape(-1, 3, 3, 2)
        offsets = gems[:, [[0, 1, 2], [1, 0, 2]]] - cells[:, :, None, None]  # [episodes, agents, colours, gems, 2]
        offsets = np.take_along_axis(offsets, _length(offsets).argsort(-1, kind="stable")[..., None], -2)
        offsets = np.concatenate([cells[:, ::-1] - cells, offsets.reshape(-1, 2, 18)], -1)
        return np.concatenate([cells / self.size, offsets / self.size, np.sign(offsets)], -1)

    def global_features(self, states: Array) -> Array:
        return states.reshape(len(states), -1) / self.size

    def restore(self, features: Array, global_features: Array) -> Array:
        return self._whole(global_features).reshape(len(features), -1, 2)

    def describe(self, state: Array, seat: int) -> str:
        return _in_words(seat, state[_AGENTS], [*state[_GEMS].reshape(3, 3, 2)])

    def _cells(self, seeds: Seeds, count: int, first: int) -> Array:
        """Uniform in the rows and columns from `first` on."""
        return first + (self.uniforms(seeds, 2 * count) * (self.size - first)).astype(np.int64).reshape(-1, count, 2)

    def _whole(self, scaled: Array) -> Array:
        return np.rint(scaled * self.size).astype(np.int64)

    def _collector(self, agent: str, view: View) -> list[float]:
        cell, other, *gems = self._whole(np.array(view.features[:22])).reshape(-1, 2)
        own, purple = gems[0], np.array(gems[6:])
        has_time = _length(own) + _length(purple - own).min() <= _length(purple - other).min()
        goal = cell + (own if has_time else purple[0])
        return softmax(-_BOT_RATIONALITY * _length(_walked(cell, np.arange(len(_ACTIONS)), self.size) - goal)).tolist()


def _length(offsets: Array) -> Array:
    """Manhattan distance."""
    return np.abs(offsets).sum(-1)


class Solution(NamedTuple):
    model: TabularModel
    q: Array  # in units of rationality times reward
    policy: Array


@dataclass(config=registry.STRICT, kw_only=True)
class MiniGems(_GemGame):
    """Two agents collect gems on a 4x4 grid: their own alone, and purple ones together. Solved exactly.

    `bot:expert` plays the logit quantal response equilibrium at a discount of 0.9. Training logs `normalized_return`
    (0 for uniform play, 1 for the expert) and `expert_kl`, the divergence from the expert in the states that it visits.

    Attributes:
        own_gem, purple: What they pay.
        rationality: The expert's inverse temperature. At 4 the equilibrium is no longer unique.
    """

    name = "mini-gems"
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
        cells, own, purple = _collected(states, actions)
        bits = _STATES[states, 2:] ^ np.concatenate([own, purple], 1)
        after = np.ravel_multi_index((*(cells @ (_SIDE, 1)).T, *bits.T), _PARTS)
        return np.asarray(after), self.own_gem * own + self.purple * purple, np.zeros(len(states), bool)

    def reward_terms(self, states: Array, actions: Array) -> dict[str, Array]:
        _, own, purple = _collected(states, actions)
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
        (model, _, expert), (uniform, best, visited) = self.solution, self._baselines
        returns, tiny = model.returns(policy, self.ticks), np.finfo(float).tiny
        normalized = float(np.mean((returns - uniform) / (best - uniform)))
        kl = (expert * (np.log(expert.clip(tiny)) - np.log(policy.clip(tiny)))).sum(1) @ visited
        values = {f"value/{agent}": x for agent, x in zip(self.agents, returns.tolist(), strict=True)}
        return {"normalized_return": normalized, "expert_kl": float(kl.mean()), **values, "score": normalized}

    @cached_property
    def _baselines(self) -> tuple[Array, Array, Array]:
        """The returns of uniform and of expert play, and the share of its time that the expert is in each state."""
        model, _, expert = self.solution
        uniform, best = (model.returns(x, self.ticks) for x in (np.full_like(expert, 1 / len(_ACTIONS)), expert))
        return uniform, best, model.visits(expert, self.ticks).sum((0, 1)) / self.ticks

    @cached_property
    def _views(self) -> dict[str, list[View]]:
        features = [*map(tuple, _FEATURES.tolist())]
        return {
            agent: [
                View(observation=_described(state, seat), actions=_ACTIONS, rules=self.rules, features=numbers)
                for state, numbers in enumerate(features)
            ]
            for seat, agent in enumerate(self.agents)
        }

    def _expert(self, agent: str, view: View) -> list[float]:
        state = np.dot(view.features, _WORTH)
        return self.solution.policy[self.agents.index(agent), :, int(state)].tolist()


def _collected(states: Array, actions: Array) -> tuple[Array, Array, Array]:
    """The new cells, who collects their own gem, and [episodes, 1] whether the purple ones are collected."""
    cells, bits = _walked(_CELLS[states], actions, _SIDE), _STATES[states, 2:]
    on_purple = (cells[:, :, None] == _PURPLE_CELLS[bits[:, 2], None]).all(-1).any(-1)
    return cells, (cells == _OWN_CELLS[(0, 1), bits[:, :2]]).all(-1), on_purple.all(1, keepdims=True)


@lru_cache(2 * len(_STATES))
def _described(state: int, seat: int) -> str:
    red, blue, purple = _STATES[state, 2:]
    return _in_words(seat, _CELLS[state], [_OWN_CELLS[0, [red]], _OWN_CELLS[1, [blue]], _PURPLE_CELLS[purple]])


@lru_cache(8)
def _solved(own_gem: float, purple: float, rationality: float) -> Solution:
    model = TabularModel(MiniGems(own_gem=own_gem, purple=purple))
    q = model.solve(rationality * model.rewards, _GAMMA)
    return Solution(model, q, model.soft(q)[0])
