"""Means with confidence intervals, and tests of differences. Intervals are at 95%."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from math import comb, sqrt
from statistics import NormalDist, fmean, stdev
from typing import Any, Self

Span = tuple[float, float]  # the lowest and the highest value that there can be
ALPHA = 0.05
_Z = NormalDist().inv_cdf(1 - ALPHA / 2)
_NO_SPREAD = 1e-12


@dataclass(frozen=True)
class Figure:
    """A mean with its 95% confidence interval, which is None where there is one sample, or no spread to judge by.

    Attributes:
        samples: How many tasks, episodes or seeds it is over. 0 if that is not known.
        values: Of a mean over seeds, the value of each, in their order. Otherwise empty.
    """

    mean: float
    low: float | None = None
    high: float | None = None
    samples: int = 0
    values: Sequence[float] = ()

    @classmethod
    def of(cls, samples: Iterable[float]) -> Self:
        """The mean over n seeds, with Student's interval: mean ± t(0.975, n - 1) * std / sqrt(n)."""
        values = list(samples)
        mean, count = fmean(values), len(values)
        if count == 1:
            return cls(mean, None, None, count, values)
        margin = t_quantile(count - 1) * stdev(values) / sqrt(count)
        return cls(mean, mean - margin, mean + margin, count, values)

    @classmethod
    def normal(cls, mean: float, standard_error: float) -> Self:
        """With the normal approximation's interval."""
        return cls(mean, mean - _Z * standard_error, mean + _Z * standard_error)

    def minus(self, other: Self) -> Self:
        """The difference of two means over seeds, paired by seed, so that the noise which they share cancels."""
        return self.of(own - theirs for own, theirs in zip(self.values, other.values, strict=True))

    def widened(self, worst: "Figure", best: "Figure") -> "Figure":
        """With an interval that reaches from that with the missing data at their worst to that at their best."""
        low = worst.mean if worst.low is None else worst.low
        high = best.mean if best.high is None else best.high
        if high - low < _NO_SPREAD:
            return self
        return Figure(self.mean, min(low, self.mean), max(high, self.mean), self.samples)

    def __str__(self) -> str:
        if self.values:  # only Student's interval is sure to be symmetric
            return f"{self.mean:.4f}" + ("" if self.high is None else f" ± {self.high - self.mean:.4f}")
        return f"{self.mean:z.3f}" + ("" if self.high is None else f" [{self.low:z.3f}, {self.high:z.3f}]")


def t_quantile(freedom: float, tail: float = ALPHA / 2) -> float:
    """The value that Student's t with these degrees of freedom exceeds with probability `tail`."""
    from scipy.special import stdtrit  # slow to import

    return float(stdtrit(freedom, 1 - tail))


def student(values: Sequence[float]) -> Figure:
    """The mean with Student's t interval."""
    found = Figure.of(values)
    low, high = (None, None) if max(values) - min(values) < _NO_SPREAD else (found.low, found.high)
    return Figure(found.mean, low, high, len(values))


def wilson(values: Sequence[float], episodes: int, span: Span = (0, 1)) -> Figure:
    """The mean of a rate, or of a return within `span`, with Wilson's score interval.

    Each value is a mean over up to `episodes` episodes of a task. The effective sample size is the number of coin
    flips that would give the width of Student's interval over the tasks (after Korn and Graubard, 1998). That is never
    fewer than the tasks, nor more than the episodes.
    """
    floor, width, count = span[0], span[1] - span[0], len(values)
    rates = [(value - floor) / width for value in values]
    rate, spread = fmean(rates), student(rates)
    if count == 1:
        return student(values)
    flips = rate * (1 - rate) * (_Z / (spread.high - rate)) ** 2 if spread.high is not None else count
    low, high = wilson_ends(rate, min(max(flips, count), count * episodes))
    low, high = (0.0 if rate == 0 else low), (1.0 if rate == 1 else high)
    return Figure(fmean(values), floor + width * low, floor + width * high, count)


def wilson_ends(rate: Any, flips: Any) -> tuple[Any, Any]:
    """The ends of Wilson's score interval for a rate in so many coin flips. Both may be arrays."""
    pull = _Z**2 / flips
    centre, margin = (rate + pull / 2) / (1 + pull), (pull * rate * (1 - rate) + pull**2 / 4) ** 0.5 / (1 + pull)
    return centre - margin, centre + margin


def span_of(returns: Collection[float], scoring: str | None = None) -> Span | None:
    """The span of returns that are wins and losses, or passes and fails. None for any others."""
    if scoring == "win-loss" and set(returns) <= {-1, 0, 1}:
        return (-1, 1)
    return (0, 1) if scoring != "margin" and set(returns) <= {0, 1} else None


def limits_of(returns: Collection[float], span: Span | None) -> Span:
    """The worst and the best that a missing return is taken to be: the span's ends, or else the extremes seen and 0."""
    return span or (min([0, *returns]), max([0, *returns]))


def mean_of(values: Sequence[float], episodes: int, span: Span | None) -> Figure:
    """The mean over tasks, with Wilson's interval if there is a `span`, and else Student's."""
    return wilson(values, episodes, span) if span else student(values)


def paired(differences: Sequence[float], episodes: int, span: Span | None) -> Figure:
    """The mean of the differences on each task, with Student's interval over the `padded` ones."""
    if span is None or len(differences) == 1:
        return student(differences)
    mean, width = fmean(differences), span[1] - span[0]
    wider = Figure.of(padded(differences, episodes, span))
    assert wider.low is not None and wider.high is not None  # noqa: PT018
    return Figure(mean, max(-width, min(mean, wider.low)), min(width, max(mean, wider.high)), len(differences))


def padded(differences: Sequence[float], episodes: int, span: Span | None) -> list[float]:
    """The differences and, with a `span`, two tasks on which one episode goes each way (after Bonett and Price, 2012).

    Wins and losses differ on few tasks, or alike on all, which would make Student's interval too narrow.
    """
    if span is None:
        return list(differences)
    step = (span[1] - span[0]) / episodes
    return [*differences, step, -step]


def p_value(differences: Sequence[float]) -> float:
    """The p-value of the two-sided t-test that their mean is 0, or of the sign test where they are all alike."""
    from scipy.special import stdtr  # slow to import

    mean, count = fmean(differences), len(differences)
    if max(differences) - min(differences) < _NO_SPREAD:
        return 2 / 2**count if abs(mean) > _NO_SPREAD else 1.0
    return 2 * float(stdtr(count - 1, -abs(mean) * sqrt(count) / stdev(differences)))


def holm(p_values: Sequence[float], alpha: float = ALPHA) -> list[bool]:
    """Holm's correction (1979): which of several tests are significant, at a family-wise error rate of `alpha`."""
    significant = [False] * len(p_values)
    for rank, test in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        if p_values[test] > alpha / (len(p_values) - rank):
            break
        significant[test] = True
    return significant


def pass_hat(passes: int, tries: int, k: int) -> float:
    """pass^k, the unbiased chance that k tries all pass: C(passes, k) / C(tries, k) (tau-bench, arXiv:2406.12045)."""
    return comb(passes, k) / comb(tries, k)


def gini(values: Sequence[float]) -> float:
    """The Gini coefficient: the mean gap between two values over twice their mean. It is 0 if the mean is 0."""
    total = sum(values)
    return sum(abs(x - y) for x in values for y in values) / (2 * len(values) * total) if total else 0.0
