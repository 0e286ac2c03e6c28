"""A game with two good actions, whose mean is a bad one."""

from typing import ClassVar

import numpy as np
from pydantic.dataclasses import dataclass

from sparring.core import registry
from sparring.games.array_game import Array, ArrayGame
from sparring.games.base import AGENT, Box
from sparring.games.rng import Seeds

GAP, _REACH = 0.5, 0.15


@dataclass(config=registry.STRICT)
class TwoModes(ArrayGame):
    """Steer through one of two gaps in a wall. A policy that averages a log of both hits the wall between them."""

    name = "two-modes"
    agents = (AGENT,)
    box = Box([-1], [1])
    rules = f"A wall has gaps at -{GAP} and {GAP}. Steer to within {_REACH} of either to earn 1. Elsewhere you earn 0."
    scoring = "solo"
    worst_return = 0.0
    bots: ClassVar = {"either": "sparring.policies.baselines:TwoModesExpert"}

    def initial(self, seeds: Seeds) -> Array:
        return np.zeros((len(seeds), 1))

    def advance(self, states: Array, actions: Array, seeds: Seeds) -> tuple[Array, Array, Array]:
        return states, abs(abs(actions[..., 0]) - GAP) <= _REACH, np.ones(len(states), bool)

    def features(self, states: Array) -> Array:
        return np.ones((len(states), 1, 1))

    def describe(self, state: Array, seat: int) -> str:
        return "The wall is ahead."
