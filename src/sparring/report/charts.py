"""Where things go in a chart, in percent of its size. The templates draw them as SVG, so they fit any screen."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import asinh, ceil, floor, isclose, isfinite, log10
from typing import Any, NamedTuple

import numpy as np

from sparring.report.text import number, shortened

_MOST_POINTS, _MOST_LINES = 200, 16
_MARGIN = 0.04


class Span(NamedTuple):
    """A value, with its interval if it has one."""

    value: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Sequence[float]
    warp: Callable[[float], float] = float

    def at(self, value: float) -> float:
        """From the left. What is out of range lies on the edge."""
        low, value, high = map(self.warp, (self.low, min(max(value, self.low), self.high), self.high))
        return round(100 * (value - low) / (high - low), 2)

    def down(self, value: float) -> float:
        """From the top."""
        return round(100 - self.at(value), 2)


def linear(values: Iterable[float | None], *, whole: bool = False) -> Axis:
    """A little wider than the values, but not past a 0 that ends them. With `whole`, as for updates, just as wide."""
    known = [x for x in values if x is not None and isfinite(x)] or [0]
    low, high = min(known), max(known)
    if high - low <= 1e-9 * max(abs(low), abs(high), 1e-9):
        low, high = (low, low + 1) if whole else (low - (abs(low) or 1) / 2, high + (abs(high) or 1) / 2)
    padding = 0 if whole else _MARGIN * (high - low)
    low, high = low and low - padding, high and high + padding
    unit = 10.0 ** floor(log10(least := max((high - low) / 6, whole)))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least * (1 - 1e-9))
    return Axis(low, high, [step * count for count in range(ceil(low / step - 1e-9), floor(high / step + 1e-9) + 1)])


def logarithmic(values: Sequence[float]) -> Axis:
    """Of values above 0."""
    low, high = min(values) / 1.25, max(values) * 1.25
    factors = (1, 1.5, 2, 3, 5, 7) if high < 20 * low else (1, 3) if high < 1000 * low else (1,)
    marks = [factor * 10.0**power for power in range(floor(log10(low)), ceil(log10(high))) for factor in factors]
    return Axis(low, high, [x for x in marks if low <= x <= high], log10)


def through_zero(values: Sequence[float], small: float) -> Axis:
    """Logarithmic, but linear within about `small` of 0."""
    small = 10.0 ** round(log10(small))
    marks = [small * 10**power for power in range(ceil(log10(max(*values, small) / small)) + 1)]
    low = min(*values, 0) - small / 4
    return Axis(low, marks[-1], [*(-x for x in marks if -x >= low), 0, *marks], lambda x: asinh(2 * x / small))


def axis_of(spans: Iterable[Span], *more: float) -> Axis:
    return linear([*more, *(x for span in spans for x in span)])


class Line(NamedTuple):
    """`path` and `band` are SVG's lists of points, and `readings` are what the legend shows under the pointer."""

    label: str
    path: str
    band: str
    dots: list[tuple[float, float]]
    readings: list[tuple[float, str, str]]


class Curves(NamedTuple):
    title: str
    unit: str
    x: Axis
    y: Axis
    lines: list[Line]
    note: str


def curves(title: str, named: Mapping[str, Mapping[Any, Span]], unit: str = "update", *, zero: bool = False) -> Curves:
    """A line for each name, in the band of its intervals. `zero` puts 0 in view."""
    finite = {name: {x: y for x, y in own.items() if isfinite(y.value)} for name, own in named.items()}
    shown = {name: _thinned(own) for name, own in [item for item in finite.items() if item[1]][:_MOST_LINES]}
    x = linear((x for own in shown.values() for x in own), whole=True)
    y = axis_of((span for own in shown.values() for span in own.values()), *([0] if zero else []))
    notes = [f"The first {_MOST_LINES} of {len(named):,} lines."] if len(named) > _MOST_LINES else []
    if (size := ceil(max(map(len, finite.values()), default=0) / _MOST_POINTS)) > 1:
        notes.append(f"A point is the mean of up to {size:,}.")
    return Curves(title, unit, x, y, [_line(name, own, x, y) for name, own in shown.items()], " ".join(notes))


def _thinned(points: Mapping[float, Span]) -> dict[float, Span]:
    """The means of neighbours, each at the last of them. The mean of their intervals errs on the wide side.

    All are means of equally many, or the curve would look noisier in one part. So the first two may overlap.
    """
    order = sorted(points)
    if len(order) <= _MOST_POINTS:
        return {x: points[x] for x in order}
    rows, size = np.array([(x, *points[x]) for x in order], float), ceil(len(order) / _MOST_POINTS)
    ends = sorted({size, *range(len(rows), size, -size)})
    means = {rows[end - 1, 0]: rows[end - size : end, 1:].mean(0).tolist() for end in ends}
    return {x: Span(y, low, high) if isfinite(low + high) else Span(y) for x, (y, low, high) in means.items()}


def _line(label: str, points: Mapping[float, Span], x: Axis, y: Axis) -> Line:
    def listed(pairs: Iterable[tuple[float, Any]]) -> str:
        return " ".join(f"{x.at(u):g},{y.down(value):g}" for u, value in pairs)

    bounded = [(u, span) for u, span in points.items() if span.high is not None]
    return Line(
        shortened(label),
        path=listed((u, span.value) for u, span in points.items()),
        band=listed([*((u, span.high) for u, span in bounded), *((u, span.low) for u, span in bounded[::-1])]),
        dots=[(x.at(u), y.down(span.value)) for u, span in points.items()] if len(points) <= 25 else [],
        readings=[(x.at(u), number(u, 6), reading(span)) for u, span in points.items()],
    )


def reading(span: Span) -> str:
    return f"{number(span.value)} {margin(span, partial(number, digits=2))}".strip()


def margin(span: Span, written: Callable[[float], str]) -> str:
    """An interval as ± its half-width, or as both its ends where the value is not in its middle."""
    if span.low is None or span.high is None:
        return ""
    above, below = span.high - span.value, span.value - span.low
    return (
        f"± {written(above)}" if isclose(above, below, rel_tol=1e-3) else f"[{written(span.low)}, {written(span.high)}]"
    )
