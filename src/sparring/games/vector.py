"""`VectorEnv`: many episodes of one game as arrays, with no text and no Python object for each decision.

A game that has `vector_env(count)` can be played so. Each of its environments holds one episode at a time.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from sparring.games.rng import Seeds
from sparring.tables.table import Floats, Ints


class Observations(NamedTuple):
    features: Floats  # [envs, agents, width]
    legal: NDArray[np.bool_]  # [envs, agents, actions]
    global_features: Floats  # [envs, global_width]
    acting: NDArray[np.bool_]  # [envs, agents]


class Stepped(NamedTuple):
    """The result of a step. Each field is [envs, agents]."""

    rewards: Floats
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]


class VectorEnv(Protocol):
    def start(self, envs: Ints, seeds: Seeds) -> None:
        """Begin in these environments the episodes that the game's own `start` gives for these seeds."""

    def see(self, envs: Ints) -> Observations:
        """The observations, also after the end, for bootstrapping."""

    def step(self, envs: Ints, actions: NDArray[Any]) -> Stepped:
        """`actions` are [envs, agents] indices into the layout's actions, or [envs, agents, size] points of its box."""

    def close(self) -> None: ...
