"""Means over seeds, with intervals."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import sqrt
from statistics import fmean, stdev
from typing import Self


@dataclass(frozen=True)
class Estimate:
    """A mean over n seeds with its 95% interval, mean ± t(0.975, n - 1) * std / sqrt(n). One seed has none.

    Attributes:
        values: One for each seed, in the order of the seeds.
    """

    mean: float
    low: float | None
    high: float | None
    values: list[float]

    @classmethod
    def of(cls, samples: Iterable[float]) -> Self:
        from scipy.special import stdtrit  # slow to import, and `train` has no use for it

        values = list(samples)
        mean, count = fmean(values), len(values)
        if count == 1:
            return cls(mean, None, None, values)
        reach = float(stdtrit(count - 1, 0.975)) * stdev(values) / sqrt(count)
        return cls(mean, mean - reach, mean + reach, values)

    def minus(self, other: Self) -> Self:
        """The difference, paired by seed: luck that both sides shared cancels."""
        return self.of(own - theirs for own, theirs in zip(self.values, other.values, strict=True))

    def __str__(self) -> str:
        return f"{self.mean:.4f}" + ("" if self.high is None else f" ± {self.high - self.mean:.4f}")
