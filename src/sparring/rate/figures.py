"""Means over tasks, with 95% intervals. A task counts once, however often it is repeated."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import comb, sqrt
from statistics import NormalDist, fmean

from sparring.runs.intervals import Estimate

Span = tuple[float, float]
_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Figure:
    """A mean over `samples` tasks or episodes. It has no interval where there is only one, or no spread to judge by."""

    mean: float
    low: float | None
    high: float | None
    samples: int

    def __str__(self) -> str:
        return f"{self.mean:z.3f}" + ("" if self.high is None else f" [{self.low:z.3f}, {self.high:z.3f}]")


def student(values: Sequence[float]) -> Figure:
    found = Estimate.of(values)
    low, high = (None, None) if max(values) - min(values) < 1e-12 else (found.low, found.high)
    return Figure(found.mean, low, high, len(values))


def wilson(values: Sequence[float], episodes: int, span: Span = (0, 1)) -> Figure:
    """For a rate, or a return within `span`. Each value is a mean over up to `episodes` episodes of one task.

    Wilson's interval, for as many coin flips as would give the width of Student's interval over the tasks (after
    Korn and Graubard, 1998). That is never fewer than the tasks, nor more than the episodes.
    """
    floor, width, count = span[0], span[1] - span[0], len(values)
    rates = [(value - floor) / width for value in values]
    rate, spread = fmean(rates), student(rates)
    if count == 1:
        return student(values)
    flips = rate * (1 - rate) * (_Z / (spread.high - rate)) ** 2 if spread.high is not None else count
    pull = _Z**2 / min(max(flips, count), count * episodes)
    centre, reach = (rate + pull / 2) / (1 + pull), sqrt(pull * rate * (1 - rate) + pull**2 / 4) / (1 + pull)
    low, high = (0.0 if rate == 0 else centre - reach), (1.0 if rate == 1 else centre + reach)
    return Figure(fmean(values), floor + width * low, floor + width * high, count)


def paired(differences: Sequence[float], episodes: int, span: Span | None) -> Figure:
    """Student's interval for the differences on each task.

    Wins and losses differ on few tasks, or alike on all, which makes that too narrow. So with a `span` two tasks are
    added, on which one episode goes each way (after Bonett and Price, 2012).
    """
    if span is None or len(differences) == 1:
        return student(differences)
    mean, width = fmean(differences), span[1] - span[0]
    padded = Estimate.of([*differences, width / episodes, -width / episodes])
    assert padded.low is not None and padded.high is not None  # noqa: PT018
    return Figure(mean, max(-width, min(mean, padded.low)), min(width, max(mean, padded.high)), len(differences))


def pass_hat(passes: int, tries: int, k: int) -> float:
    """The chance that k tries all pass, without bias: C(passes, k) / C(tries, k) (tau-bench, arXiv:2406.12045)."""
    return comb(passes, k) / comb(tries, k)
