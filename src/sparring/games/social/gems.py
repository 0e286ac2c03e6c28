"""The larger gem game of the MAMQL paper. A cell of its grid is (row, column), and row 0 is at the top."""

from collections.abc import Iterable

import numpy as np
from pydantic import Field, PositiveInt
from pydantic.dataclasses import dataclass
from scipy.special import softmax

from sparring.core import registry
from sparring.games.array_game import Array, ArrayGame
from sparring.games.base import View
from sparring.games.rng import Seeds

MOVES = ("up", "right", "down", "left", "stay")
_STEPS = np.array([(-1, 0), (0, 1), (1, 0), (0, -1), (0, 0)])

_PAYS, _GOAL, _BOT_RATIONALITY = 6.0, 7, 3.0
# A state is 12 pairs: the cells of red and blue, of 3 gems each of red, blue and purple, and (collected, 0).
_AGENTS, _GEMS, _COLOURED, _PURPLE, _COUNT = slice(2), slice(2, 11), slice(2, 8), slice(8, 11), 11


def walked(cells: Array, actions: Array, size: int) -> Array:
    """The cells that these actions lead to. A wall blocks an action."""
    return np.minimum(np.maximum(cells + _STEPS[actions], 0), size - 1)


def named(cells: Iterable[Iterable[int]]) -> str:
    return " and ".join("({}, {})".format(*cell) for cell in cells)


@dataclass(config=registry.STRICT, kw_only=True)
class Gems(ArrayGame):
    """Two agents collect gems on a 15x15 grid: their own alone, and purple ones together.

    The rules follow the code of arXiv:2503.04679, where the count of collected gems is not seen either. In place of
    its five planes, which need convolutions, the features are an agent's cell, the offsets to the other agent and to
    its own, the other's and the purple gems (each nearest first), and the signs of those offsets.

    `bot:collector` walks, with some noise, to the nearest purple gem, and takes its own on the way if it has time.

    Attributes:
        size: The side of the grid.
    """

    name = "gems"
    agents = ("red", "blue")
    moves = MOVES
    scoring = "solo"
    worst_return = 0.0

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
        after, cells = states.copy(), walked(states[:, _AGENTS], actions, self.size)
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
        own, other = self.agents[:: -1 if seat else 1]
        red, blue, purple = map(named, state[_GEMS].reshape(3, 3, 2).tolist())
        return (
            f"You are {own}, at {named(state[[seat]])}; {other} is at {named(state[[1 - seat]])}. Gems: red at {red}, "
            f"blue at {blue}, purple at {purple}."
        )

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
        return softmax(-_BOT_RATIONALITY * _length(walked(cell, np.arange(len(MOVES)), self.size) - goal)).tolist()


def _length(offsets: Array) -> Array:
    """Manhattan distance."""
    return np.abs(offsets).sum(-1)
