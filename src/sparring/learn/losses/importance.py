"""Importance sampling, for rollouts from a stale or an inexact sampler."""

from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.credit import maths
from sparring.tables.table import Floats, Ints


@dataclass(frozen=True, kw_only=True, config=STRICT)
class Importance:
    """Truncated or masked importance weights, which correct the policy loss for the sampler. Follows verl's code.

    Attributes:
        level: One ratio for each token, or their product over an agent's episode.
        mode: Cap a weight at `upper`, or set it to 0 outside `lower` to `upper`.
        lower, upper: The bounds of a weight. `lower` is used only by `mask`.
        normalize: Divide by the mean weight.
    """

    level: Literal["token", "sequence"] = "token"
    mode: Literal["truncate", "mask"] = "truncate"
    lower: NonNegativeFloat | None = None
    upper: PositiveFloat = 2.0
    normalize: bool = False

    def __call__(self, gap: Floats, sequence: Ints) -> Floats:
        """`gap` is the trained policy's log-probability minus the sampler's, at each position."""
        whole = self.level == "sequence"
        weight = np.exp((maths.total(gap, sequence) if whole else gap).clip(-20, 20))
        if self.mode == "truncate":
            weight = np.minimum(weight, self.upper)
        else:
            weight = np.where((weight >= (self.lower or 0)) & (weight <= self.upper), weight, 0.0)
        if self.normalize and len(weight):
            mean = np.average(weight, weights=1 / maths.count(sequence) if whole else None)
            weight = weight / mean if mean > 1e-8 else weight
        return weight
