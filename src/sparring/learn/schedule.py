"""Schedules of hyperparameters, such as the learning rate, and its default."""

from math import cos, pi, sqrt
from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.policies.base import PolicyInfo

_SHAMPOO_OVER_ADAM = 30


@dataclass(frozen=True, kw_only=True, config=STRICT)
class Schedule:
    """A hyperparameter schedule, from `start` at the first update to `end` at the run's last.

    As a setting it also takes a number, which stays constant. A resume with more `updates` stretches it.

    Attributes:
        start: The value at the first update.
        end: The value at the last. By default it stays at `start`.
        fraction: Reach `end` after this fraction of the run instead, and stay there. Above 1 it is never reached.
        over: Reach it at this update, however long the run is.
        shape: The curve between the two: `linear` or `cosine`. Or `inverse-sqrt`: `start` over the square root of the
            update's number, but no less than `end`.
        warmup: The first updates get 1/warmup, 2/warmup, ... of the value.
    """

    start: NonNegativeFloat
    end: NonNegativeFloat | None = None
    fraction: PositiveFloat | None = None
    over: PositiveInt | None = None
    shape: Literal["linear", "cosine", "inverse-sqrt"] = "linear"
    warmup: NonNegativeInt = 0

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, value: Any) -> Any:
        return {"start": value} if isinstance(value, int | float | str) else value

    def __call__(self, update: int, updates: int) -> float:
        """The value at an update, counted from 1, in a run of so many."""
        done = min(1.0, (update - 1) / max(self.last_update(updates) - 1, 1))
        if self.shape == "cosine":
            done = (1 - cos(pi * done)) / 2
        value = self.start if self.end is None else self.start + done * (self.end - self.start)
        if self.shape == "inverse-sqrt":
            value = max(self.start / sqrt(update), self.end or 0.0)
        return value * min(1.0, update / max(self.warmup, 1))

    def last_update(self, updates: int) -> int:
        """The update at which it reaches `end`."""
        return self.over or round((self.fraction or 1) * updates)

    @property
    def always_zero(self) -> bool:
        return not (self.start or self.end)


def default_rate(policy: Any, optimizer: str, for_language_model: float) -> Schedule:
    """The learning rate where none is set: the policy's `typical_learning_rate`, if it has one."""
    rate = PolicyInfo(policy).typical_learning_rate or for_language_model
    return Schedule(start=rate * _SHAMPOO_OVER_ADAM if optimizer == "shampoo" else rate)
