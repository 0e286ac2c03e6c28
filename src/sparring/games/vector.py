"""Many episodes of one game as arrays, with no text and no Python object for each decision.

A game that has `lanes(count)` can be played so. A lane holds one episode at a time.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from sparring.games.rng import Seeds
from sparring.tables.table import Floats, Ints


class Seen(NamedTuple):
    features: Floats  # [lanes, agents, width]
    legal: NDArray[np.bool_]  # [lanes, agents, moves]
    global_features: Floats  # [lanes, global_width]
    acting: NDArray[np.bool_]  # [lanes, agents]


class Stepped(NamedTuple):
    """Each is [lanes, agents]."""

    rewards: Floats
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]


class Lanes(Protocol):
    def start(self, lanes: Ints, seeds: Seeds) -> None:
        """Begin in these lanes the episodes that the game's own `start` gives for these seeds."""

    def see(self, lanes: Ints) -> Seen:
        """Also after the end, for bootstrapping."""

    def step(self, lanes: Ints, actions: NDArray[Any]) -> Stepped:
        """`actions` are [lanes, agents] places among the layout's moves, or [lanes, agents, size] points of its box."""

    def close(self) -> None: ...
