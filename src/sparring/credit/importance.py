"""Importance sampling, for rollouts from a stale or an inexact sampler. Training and the audit share it."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeFloat, PositiveFloat
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.credit import maths
from sparring.tables.table import Floats, Ints

DPPO_BOUND = 0.2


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
        outside = self.upper if self.mode == "truncate" else 0.0
        weight = np.where(self.clips(gap, sequence), outside, self._ratio(gap, sequence))
        if self.normalize and len(weight):
            mean = np.average(weight, weights=1 / maths.count(sequence) if self.level == "sequence" else None)
            weight = weight / mean if mean > 1e-8 else weight
        return weight

    def clips(self, gap: Floats, sequence: Ints) -> NDArray[np.bool_]:
        """Which positions have their weight truncated or masked."""
        ratio, lower = self._ratio(gap, sequence), self.lower if self.mode == "mask" else None
        return (ratio > self.upper) | (ratio < (lower or 0))

    def _ratio(self, gap: Floats, sequence: Ints) -> Floats:
        return np.exp((maths.total(gap, sequence) if self.level == "sequence" else gap).clip(-20, 20))


def dppo_mask(moved: Any, advantage: Any, low: float = DPPO_BOUND, high: float = DPPO_BOUND) -> Any:
    """Which positions DPPO drops, for arrays or tensors. `moved` is the probability now minus the sampler's."""
    return ((advantage > 0) & (moved > high)) | ((advantage < 0) & (moved < -low))
