"""A number that changes as training goes on."""

import dataclasses
from math import cos, pi
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, NonNegativeFloat, NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass

from sparring.catalogue import STRICT


@dataclass(frozen=True, kw_only=True, config=STRICT)
class Schedule:
    """Goes from `start` at the first update to `end` at update `over`, and stays there.

    Attributes:
        end: By default the value stays at `start`.
        over: By default the run's `updates` when it first starts. Raising those later does not move it.
        warmup: The first updates get 1/warmup, 2/warmup, ... of the value.
    """

    start: NonNegativeFloat
    end: NonNegativeFloat | None = None
    over: PositiveInt | None = None
    shape: Literal["linear", "cosine"] = "linear"
    warmup: NonNegativeInt = 0

    def lasting(self, updates: int) -> "Schedule":
        return self if self.end is None or self.over else dataclasses.replace(self, over=max(updates, 1))

    def __call__(self, update: int) -> float:
        """The value at an update, counted from 1."""
        done = min(1.0, (update - 1) / max((self.over or 1) - 1, 1))
        if self.shape == "cosine":
            done = (1 - cos(pi * done)) / 2
        value = self.start if self.end is None else self.start + done * (self.end - self.start)
        return value * min(1.0, update / max(self.warmup, 1))

    @property
    def always_zero(self) -> bool:
        return not (self.start or self.end)


def _from_number(value: Any) -> Any:
    return value if isinstance(value, dict | Schedule) else {"start": value}


Scheduled = Annotated[Schedule, BeforeValidator(_from_number)]
