"""Discounted sums and shifts along trajectories of rows or tokens."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparring.tables import Floats, Ints, Steps


class Chain:
    """Rows or tokens, ordered along their trajectories. All arguments and results are in the table's own order.

    Attributes:
        trajectory: The one that each position is on.
        order: The positions, trajectory by trajectory, in the order of play.
    """

    def __init__(self, trajectory: Ints, order: Ints) -> None:
        self.trajectory, self.order = trajectory, order
        self._ends = np.diff(trajectory[order], append=-1) != 0

    @classmethod
    def of(cls, steps: Steps) -> "Chain":
        """The rows, where the one after a row is the same agent's next decision."""
        trajectory, turn = steps.trajectories(), steps.turns()
        if turn.dtype.kind == "i" and len(turn) and (span := int(turn.max()) - int(turn.min()) + 1) < 2**31:
            return cls(trajectory, np.argsort(trajectory * span + turn))  # one key sorts far faster than two
        return cls(trajectory, np.lexsort((turn, trajectory)))

    def backwards(self) -> "Chain":
        return Chain(self.trajectory, self.order[::-1])

    @cached_property
    def last(self) -> NDArray[np.bool_]:
        return self._unsort(self._ends)

    @cached_property
    def index(self) -> Ints:
        """How many positions come before each one on its trajectory."""
        places = np.arange(len(self.order))
        return self._unsort(places - np.maximum.accumulate(np.where(np.roll(self._ends, 1), places, 0)))

    def split(self) -> list[Ints]:
        """The positions of each trajectory, in the order of play."""
        return np.split(self.order, np.flatnonzero(self._ends)[:-1] + 1)

    def following(self, values: NDArray[Any], end: Any = 0) -> NDArray[Any]:
        """The value at the next position, or `end` where there is none."""
        return np.where(self.last, end, self._unsort(np.roll(values[self.order], -1)))

    def preceding(self, values: NDArray[Any], start: Any = 0) -> NDArray[Any]:
        return self.backwards().following(values, start)

    def sums(self, values: NDArray[Any], decay: float | Floats = 1.0) -> Floats:
        """y_t = values_t + decay_t * y_(t+1), with 0 past the end.

        Each round doubles the span that is summed, so a trajectory of length T takes log2(T) rounds.
        """
        sums = values[self.order].astype(np.float64, copy=False)
        factor = np.where(self._ends, 0.0, decay[self.order] if isinstance(decay, np.ndarray) else decay)
        stride = 1
        while factor.any():
            sums[:-stride] += factor[:-stride] * sums[stride:]
            factor[:-stride] = factor[:-stride] * factor[stride:]
            stride *= 2
        return self._unsort(sums)

    def carry(self, values: Floats, marked: NDArray[np.bool_]) -> Floats:
        """The value at the latest marked position up to each one, or 0 if there is none."""
        return self.backwards().sums(np.where(marked, values, 0), 1.0 - marked)

    def _unsort(self, values: NDArray[Any]) -> NDArray[Any]:
        result = np.empty_like(values)
        result[self.order] = values
        return result


def rewards_to_go(steps: Steps, gamma: float) -> Floats:
    """G_t = r_t + gamma * G_(t+1), along each agent's own decisions."""
    return Chain.of(steps).sums(steps["reward"], gamma)
