"""Continuous moves."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparring.errors import SparringError


@dataclass(frozen=True)
class Box:
    """The moves that are lists of numbers, each between its `low` and its `high`."""

    low: Sequence[float]
    high: Sequence[float]

    def __post_init__(self) -> None:
        low, high = tuple(map(float, self.low)), tuple(map(float, self.high))
        if not 0 < len(low) == len(high) or not all(isfinite(b - a) and a < b for a, b in zip(low, high, strict=True)):
            raise SparringError(f"A Box needs a finite `low` below each `high`, but got {[*low]} and {[*high]}.")
        object.__setattr__(self, "low", low)
        object.__setattr__(self, "high", high)

    def __len__(self) -> int:
        return len(self.low)

    def __str__(self) -> str:
        return f"[{', '.join(f'{low:g} to {high:g}' for low, high in zip(self.low, self.high, strict=True))}]"

    def stretched(self, points: NDArray[Any]) -> NDArray[np.float64]:
        """From between -1 and 1 into the box."""
        low, high = np.array(self.low), np.array(self.high)
        return (low + (points + 1) / 2 * (high - low)).clip(low, high)

    def read(self, move: Any) -> tuple[float, ...] | None:
        """The numbers of a move, which may also be written out as text. None unless it is in the box."""
        if isinstance(move, str):
            move = re.split(r"[,\s]+", move.strip("[]() \n"))
        try:
            numbers = tuple(map(float, move)) if hasattr(move, "__iter__") else (float(move),)
            inside = all(low <= x <= high for low, x, high in zip(self.low, numbers, self.high, strict=True))
        except (TypeError, ValueError):
            return None
        return numbers if inside else None
