"""What a policy offers in order to play in lanes."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from sparring.games.layout import Layout
from sparring.games.luck import Seeds
from sparring.tables.table import Floats, Ints


class Situations(NamedTuple):
    """Decisions to make, one to a row."""

    layout: Layout  # of the game
    seat: Ints
    features: Floats  # [rows, width]
    legal: NDArray[np.bool_]  # [rows, moves]
    seeds: Seeds  # the source of all chance in this decision
    lasting: Seeds  # the same for all of one agent's decisions in one episode


@runtime_checkable
class ArrayPolicy(Protocol):
    def act_on(self, situations: Situations) -> tuple[NDArray[Any], dict[str, NDArray[Any]]]:
        """Places among the layout's moves, or points of its box; and columns of one number for each row."""
