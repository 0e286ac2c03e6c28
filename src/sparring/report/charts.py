"""Chart layout: axes and lines, in percent of the chart. The templates draw them as SVG, so they fit any screen."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import asinh, ceil, floor, isclose, isfinite, log10
from typing import Any, Literal, NamedTuple

import numpy as np

from sparring.report.text import number, shortened
from sparring.stats import Figure

_MOST_POINTS, _MOST_LINES = 200, 16
_MARGIN = 0.04
_LONGEST_NAME = 1000


@dataclass(frozen=True)
class Axis:
    """A `symlog` scale is linear within about `small` of 0."""

    low: float
    high: float
    ticks: Sequence[float]
    scale: Literal["linear", "log", "symlog"] = "linear"
    small: float = 1

    def warp(self, value: float) -> float:
        return {"linear": float, "log": log10, "symlog": lambda x: asinh(2 * x / self.small)}[self.scale](value)

    def at(self, value: float) -> float:
        """From the left. What is out of range lies on the edge."""
        low, value, high = map(self.warp, (self.low, min(max(value, self.low), self.high), self.high))
        return round(100 * (value - low) / (high - low), 2)

    def down(self, value: float) -> float:
        """From the top."""
        return round(100 - self.at(value), 2)

    def exported(self, label: str) -> dict[str, Any]:
        """As templates/figures.js describes an axis."""
        return vars(self) | {"label": label, "ticks": [(tick, number(tick, 5)) for tick in self.ticks]}


def linear(values: Iterable[float | None], *, whole: bool = False) -> Axis:
    """A linear axis a little wider than the values, but not past a 0 that ends them. With `whole`, just as wide."""
    known = [x for x in values if x is not None and isfinite(x)] or [0]
    low, high = min(known), max(known)
    if high - low <= 1e-9 * max(abs(low), abs(high), 1e-9):
        low, high = (low, low + 1) if whole else (low - (abs(low) or 1) / 2, high + (abs(high) or 1) / 2)
    padding = 0 if whole else _MARGIN * (high - low)
    low, high = low - padding if low else 0, high + padding if high else 0
    least = max((high - low) / 6, 1 if whole else 0)  # the shortest step between ticks
    unit = 10.0 ** floor(log10(least))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least * (1 - 1e-9))
    return Axis(low, high, [step * count for count in range(ceil(low / step - 1e-9), floor(high / step + 1e-9) + 1)])


def logarithmic(values: Sequence[float]) -> Axis:
    """A logarithmic axis, of values above 0."""
    low, high = min(values) / 1.25, max(values) * 1.25
    factors = (1, 1.5, 2, 3, 5, 7) if high < 20 * low else (1, 3) if high < 1000 * low else (1,)
    marks = [factor * 10.0**power for power in range(floor(log10(low)), ceil(log10(high))) for factor in factors]
    return Axis(low, high, [x for x in marks if low <= x <= high], "log")


def through_zero(values: Sequence[float], small: float) -> Axis:
    """A symmetric log axis, which is linear within about `small` of 0."""
    small = 10.0 ** round(log10(small))
    marks = [small * 10**power for power in range(ceil(log10(max(*values, small) / small)) + 1)]
    low = min(*values, 0) - small / 4
    return Axis(low, marks[-1], [*(-x for x in marks if -x >= low), 0, *marks], "symlog", small)


def axis_of(figures: Iterable[Figure], *more: float) -> Axis:
    """A linear axis that holds these figures with their intervals, and any more values."""
    return linear([*more, *extent(figures)])


def extent(figures: Iterable[Figure]) -> list[float]:
    """The figures' means and the ends of their intervals."""
    return [x for figure in figures for x in (figure.mean, figure.low, figure.high) if x is not None]


class Series(NamedTuple):
    """One line of a chart. `path` and `band` are SVG points, and the legend shows `readings` under the pointer."""

    label: str
    path: str
    band: str
    dots: list[tuple[float, float]]
    readings: list[tuple[float, str, str]]
    points: Mapping[float, Figure]
    averaged: int  # how many values each point is the mean of


class Curves(NamedTuple):
    title: str
    unit: str
    x: Axis
    y: Axis
    lines: list[Series]
    note: str

    def exported(self) -> dict[str, Any]:
        """As templates/figures.js describes a chart."""
        series = [
            {
                "name": shortened(line.label, _LONGEST_NAME),
                "averaged": line.averaged,
                "points": [(float(x), *with_ends(y)) for x, y in line.points.items()],
            }
            for line in self.lines
        ]
        bands = "Bands are 95% intervals. " if any(line.band for line in self.lines) else ""
        return {
            "kind": "curves",
            "title": self.title,
            "note": (bands + self.note).strip(),
            "x": self.x.exported(self.unit),
            "y": self.y.exported(re.split(r", | \((?!nats)", self.title)[0]),  # the title, without its remarks
            "series": series,
        }


class Point(NamedTuple):
    """A point of a scatter. A `flagged` one has another colour and shape, and `reading` is shown under the pointer."""

    name: str
    x: Figure
    y: Figure
    flagged: bool
    reading: str


class Scatter(NamedTuple):
    """`labels` are of x and y, `groups` name the points that are not flagged and those that are."""

    title: str
    note: str
    x: Axis
    y: Axis
    labels: tuple[str, str]
    groups: tuple[str, str]
    points: Sequence[Point]
    line: Sequence[tuple[float, float]] = ()

    def exported(self) -> dict[str, Any]:
        """As templates/figures.js describes a scatter."""
        series = [
            {"name": name, "points": [_exported(point) for point in self.points if point.flagged == flagged]}
            for name, flagged in zip(self.groups, (False, True), strict=True)
        ]
        axes = {"x": self.x.exported(self.labels[0]), "y": self.y.exported(self.labels[1])}
        return {"kind": "scatter", "title": self.title, "note": self.note, **axes, "series": series, "line": self.line}


def _exported(point: Point) -> list[Any]:
    x, *ends = with_ends(point.x)
    return [x, *with_ends(point.y), *ends, shortened(point.name, _LONGEST_NAME)]


def with_ends(figure: Figure) -> list[float | None]:
    """The mean and the ends of its interval, as JSON can hold them."""
    return [float(x) if x is not None and isfinite(x) else None for x in (figure.mean, figure.low, figure.high)]


def curves(
    title: str, named: Mapping[str, Mapping[Any, Figure]], unit: str = "update", *, zero: bool = False
) -> Curves:
    """A line for each name, in the band of its intervals. `zero` puts 0 in view."""
    finite = {name: {x: y for x, y in own.items() if isfinite(y.mean)} for name, own in named.items()}
    filled = [name for name, own in finite.items() if own]
    shown = {name: _thinned(finite[name]) for name in filled[:_MOST_LINES]}
    x = linear((x for own in shown.values() for x in own), whole=True)
    y = axis_of((figure for own in shown.values() for figure in own.values()), *([0] if zero else []))
    notes = [f"The first {_MOST_LINES} of {len(named):,} lines."] if len(named) > _MOST_LINES else []
    sizes = {name: ceil(len(finite[name]) / _MOST_POINTS) for name in shown}
    if (size := max(sizes.values(), default=0)) > 1:
        notes.append(f"A point is the mean of up to {size:,}.")
    lines = [_line(name, own, sizes[name], x, y) for name, own in shown.items()]
    return Curves(title, unit, x, y, lines, " ".join(notes))


def _thinned(points: Mapping[float, Figure]) -> dict[float, Figure]:
    """The means of neighbours, each at the last of them. The mean of their intervals errs on the wide side.

    All are means of equally many, or the curve would look noisier in one part. So the first two may overlap.
    """
    order = sorted(points)
    if len(order) <= _MOST_POINTS:
        return {x: points[x] for x in order}
    rows = np.array([(points[x].mean, points[x].low, points[x].high) for x in order], float)
    size = ceil(len(order) / _MOST_POINTS)
    ends = sorted({size, *range(len(rows), size, -size)})
    means = {order[end - 1]: rows[end - size : end].mean(0).tolist() for end in ends}
    return {x: Figure(y, low, high) if isfinite(low + high) else Figure(y) for x, (y, low, high) in means.items()}


def _line(label: str, points: Mapping[float, Figure], averaged: int, x: Axis, y: Axis) -> Series:
    def listed(pairs: Iterable[tuple[float, Any]]) -> str:
        return " ".join(f"{x.at(u):g},{y.down(value):g}" for u, value in pairs)

    bounded = [(u, figure) for u, figure in points.items() if figure.high is not None]
    return Series(
        label,
        path=listed((u, figure.mean) for u, figure in points.items()),
        band=listed([*((u, figure.high) for u, figure in bounded), *((u, figure.low) for u, figure in bounded[::-1])]),
        dots=[(x.at(u), y.down(figure.mean)) for u, figure in points.items()] if len(points) <= 25 else [],
        readings=[(x.at(u), number(u, 6), reading(figure)) for u, figure in points.items()],
        points=points,
        averaged=averaged,
    )


def reading(figure: Figure) -> str:
    return f"{number(figure.mean)} {margin(figure, partial(number, digits=2))}".strip()


def margin(figure: Figure, written: Callable[[float], str]) -> str:
    """An interval as ± its half-width, or as both its ends where the value is not in its middle."""
    if figure.low is None or figure.high is None:
        return ""
    above, below = figure.high - figure.mean, figure.mean - figure.low
    return (
        f"± {written(above)}"
        if isclose(above, below, rel_tol=1e-3)
        else f"[{written(figure.low)}, {written(figure.high)}]"
    )
