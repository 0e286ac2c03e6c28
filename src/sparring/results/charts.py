"""The kinds of chart that a result can be. They hold only names and numbers, which `drawing` turns into a figure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sparring.stats import Figure

MEANS = "mean, 95% interval"  # what a legend calls the usual series


@dataclass(frozen=True, kw_only=True)
class Intervals:
    """A row for each name, from the top down, with a point and a bar for each series that has a figure there.

    Attributes:
        series: By what the legend calls it, the figure of each name.
        reference: Where a line marks the value to compare with, such as 0.
    """

    title: str
    x_label: str
    y_label: str
    series: Mapping[str, Mapping[str, Figure]]
    reference: float | None = None


@dataclass(frozen=True, kw_only=True)
class Curves:
    """A line for each name, through its figure at each update or turn, with a band where those have intervals."""

    title: str
    x_label: str
    y_label: str
    lines: Mapping[str, Mapping[int, Figure]]


@dataclass(frozen=True, kw_only=True)
class HeatMap:
    """A coloured cell for each row and column. One that is absent or None stays blank.

    Attributes:
        legend: What a colour stands for.
        cells: By row, the value in each column. Where both have the same names, they get the same order.
        centre: The neutral value, such as a win rate of 0.5. Blue is above it and orange below.
    """

    title: str
    x_label: str
    y_label: str
    legend: str
    cells: Mapping[str, Mapping[str, float | None]]
    centre: float | None = None


@dataclass(frozen=True, kw_only=True)
class Scatter:
    """A point (x, y) for each name, with bars where those have intervals, and a line through the `joined` ones."""

    title: str
    x_label: str
    y_label: str
    points: Mapping[str, tuple[Figure, Figure]]
    joined: Sequence[str] = ()


Chart = Intervals | Curves | HeatMap | Scatter
