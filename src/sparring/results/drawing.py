"""Draws a chart with Matplotlib. It never uses pyplot or sets a default, so it needs no screen and leaves no trace."""

import io
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import matplotlib.figure
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, LinearSegmentedColormap
from matplotlib.ticker import MaxNLocator

from sparring.results.charts import Chart, Curves, HeatMap, Intervals, Scatter
from sparring.results.text import shortened
from sparring.stats import Figure

# Okabe and Ito's hues can be told apart with any common colour blindness. Shapes and dashes do so in grey print.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = "osD^vPX<>*"
_DASHES = ("-", "--", "-.", ":")
_DIVERGING = LinearSegmentedColormap.from_list("orange to blue", ["#d55e00", "#f7f7f7", "#0072b2"])
_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # a name may hold `$` or `_`
_NAME, _TITLE = 40, 60  # characters on a line
_WIDTH, _HEIGHT, _MARGIN, _ROW, _TALLEST = 6.4, 4.0, 1.5, 0.25, 60.0  # inches
_LEGEND_ROWS, _LEGEND_LINE = 16, 22  # entries in a column, and points for a legend under the title
_LABELLED_CELLS, _MARKED_POINTS = 12, 12  # up to so many columns show their numbers, and points their markers


class NotebookFigure(matplotlib.figure.Figure):
    """A notebook shows it once, as a cell's value. A plain one would show only after pyplot has been used."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def figure_of(chart: Chart) -> matplotlib.figure.Figure:
    figure = NotebookFigure(figsize=_size(chart), layout="constrained")
    draw(chart, figure.add_subplot())
    return figure


def draw(chart: Chart, ax: Axes) -> Axes:
    match chart:
        case Intervals():
            _intervals(chart, ax)
        case Curves():
            _curves(chart, ax)
        case HeatMap():
            _heat_map(chart, ax)
        case Scatter():
            _scatter(chart, ax)
    title = textwrap.fill(shortened(chart.title, 2 * _TITLE), _TITLE)
    ax.set_title(title, pad=_LEGEND_LINE if _on_top(chart) else None, **_AS_TEXT)
    ax.set_xlabel(shortened(chart.x_label, _TITLE), **_AS_TEXT)
    ax.set_ylabel(shortened(chart.y_label, _TITLE), **_AS_TEXT)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _size(chart: Chart) -> tuple[float, float]:
    """Large enough to give each name a line."""
    match chart:
        case Intervals():
            names = _names(chart.series.values())
            width = _WIDTH - 1 + (0 if _on_top(chart) else _length(chart.series) + 0.7)
            height = _MARGIN + _ROW * (len(names) * (1 + len(chart.series)) / 2 + 2)
        case HeatMap():
            names, columns = [*chart.cells], _columns(chart)
            width = max(_WIDTH - _MARGIN, 2 + _ROW * len(columns), 0.55 * min(len(columns), _LABELLED_CELLS) + 2)
            height = max(_HEIGHT, _MARGIN + _ROW * len(names)) + _length(columns) * 0.7
        case Curves() | Scatter():
            names = [*(chart.lines if isinstance(chart, Curves) else chart.points)]
            return _WIDTH - 1 + (_length(names) + 0.7) * _legend_columns(len(names)), _HEIGHT
    return min(width + _length(names), _TALLEST), min(height, _TALLEST)


def _length(names: Iterable[str]) -> float:
    """About how many inches the longest takes."""
    return 0.08 * min(max(map(len, names), default=0), _NAME)


def _intervals(chart: Intervals, ax: Axes) -> None:
    """Its rows go under those of any chart that is there."""
    above = [label.get_text() for label in ax.get_yticklabels()] if _entries(ax) else []
    rows = {name: row for row, name in enumerate(_names(chart.series.values()), start=len(above))}
    shared = sum(map(len, chart.series.values())) > len(rows)
    entries = _entries(ax)
    for place, (label, figures) in enumerate(chart.series.items()):
        shift = 0.5 * ((place + 0.5) / len(chart.series) - 0.5) if shared else 0
        y, (mean, low, high) = np.array([rows[name] + shift for name in figures]), _ends(figures.values())
        ax.hlines(y, low, high, color=_colour(len(entries)))
        entries.append((ax.plot(mean, y, linestyle="", **_point(len(entries)))[0], label))
    if chart.reference is not None:
        ax.axvline(chart.reference, color="0.5", linewidth=0.8, zorder=1)
    names = [*above, *(shortened(name, _NAME) for name in rows)]
    ax.set_yticks(range(len(names)), names, **_AS_TEXT)
    ax.set_ylim(max(len(names), 1) - 0.5, -0.5)
    _grid(ax, "both")
    _legend(ax, entries, on_top=_on_top(chart))


def _on_top(chart: Chart) -> bool:
    """Whether its legend fits on a line under the title."""
    return isinstance(chart, Intervals) and sum(len(label) + 6 for label in chart.series) <= _TITLE


def _curves(chart: Curves, ax: Axes) -> None:
    entries = _entries(ax)
    for index, (name, line) in enumerate(chart.lines.items(), start=len(entries)):
        x, (mean, low, high) = [*line], _ends(line.values())
        style = _point(index) if len(x) <= _MARKED_POINTS else {"color": _colour(index)}
        entries.append((ax.plot(x, mean, linestyle=_DASHES[index % len(_DASHES)], **style)[0], name))
        if len(x) == 1:  # a band of no width would not be seen
            ax.vlines(x, low, high, color=_colour(index))
        elif np.isfinite(low).any():
            ax.fill_between(x, low, high, color=_colour(index), alpha=0.18, linewidth=0)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    _grid(ax, "y")
    _legend(ax, entries)


def _scatter(chart: Scatter, ax: Axes) -> None:
    entries = _entries(ax)
    if chart.joined:
        xs, ys = zip(*((x.mean, y.mean) for x, y in map(chart.points.__getitem__, chart.joined)), strict=True)
        ax.plot(xs, ys, color="grey", linewidth=0.8, linestyle="--")
    for index, (name, point) in enumerate(chart.points.items(), start=len(entries)):
        (x, y), (left, bottom), (right, top) = _ends(point)
        ax.hlines(y, left, right, color=_colour(index), linewidth=1)
        ax.vlines(x, bottom, top, color=_colour(index), linewidth=1)
        entries.append((ax.plot([x], [y], linestyle="", **_point(index))[0], name))
    _grid(ax, "both")
    _legend(ax, entries)


def _heat_map(chart: HeatMap, ax: Axes) -> None:
    columns = _columns(chart)
    values = np.array([[row.get(column) for column in columns] for row in chart.cells.values()], float)
    if chart.centre is None:
        image = ax.imshow(values, cmap="cividis", aspect="auto", interpolation="none")
    else:
        reach = np.nanmax(np.abs(values - chart.centre), initial=0) or 1
        norm = CenteredNorm(chart.centre, reach)
        image = ax.imshow(values, cmap=_DIVERGING, norm=norm, aspect="auto", interpolation="none")
    ax.figure.colorbar(image, ax=ax).set_label(shortened(chart.legend, _TITLE), **_AS_TEXT)
    slanted: dict[str, Any] = (
        {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if _length(columns) > _ROW else {}
    )
    ax.set_xticks(range(len(columns)), [shortened(name, _NAME) for name in columns], **slanted, **_AS_TEXT)
    ax.set_yticks(range(len(values)), [shortened(name, _NAME) for name in chart.cells], **_AS_TEXT)
    ax.grid(False)
    if len(columns) <= _LABELLED_CELLS:
        for row, column in np.argwhere(np.isfinite(values)):
            value = values[row, column]
            light = np.dot(image.cmap(image.norm(value))[:3], (0.299, 0.587, 0.114)) > 0.5
            number = f"{value:z.2f}" if abs(value) < 100 else f"{value:.0f}"
            ax.text(column, row, number, ha="center", va="center", size="small", color="black" if light else "white")


def _columns(chart: HeatMap) -> list[str]:
    columns = _names(chart.cells.values())
    return [*chart.cells] if set(columns) == chart.cells.keys() else columns


def _names(mappings: Iterable[Mapping[str, Any]]) -> list[str]:
    return [*dict.fromkeys(chain.from_iterable(mappings))]


def _ends(figures: Iterable[Figure]) -> Any:
    """[3, figures]: the means, the low ends and the high ends. NaN, which is not drawn, where there is none."""
    return np.array([(figure.mean, figure.low, figure.high) for figure in figures], float).reshape(-1, 3).T


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def _point(index: int) -> dict[str, Any]:
    return {"color": _colour(index), "marker": _MARKERS[index % len(_MARKERS)], "markersize": 5}


def _grid(ax: Axes, axis: Any) -> None:
    ax.grid(axis=axis, color="0.9", linewidth=0.8)
    ax.set_axisbelow(True)


def _entries(ax: Axes) -> list[tuple[Any, str]]:
    """What its legend has so far: each mark with its name."""
    legend = ax.get_legend()
    return [*zip(legend.legend_handles, (x.get_text() for x in legend.get_texts()), strict=True)] if legend else []


def _legend(ax: Axes, entries: Sequence[tuple[Any, str]], *, on_top: bool = False) -> None:
    """Outside the axes, where it hides nothing."""
    place: dict[str, Any] = (
        {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": len(entries), "borderaxespad": 0}
        if on_top
        else {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": _legend_columns(len(entries))}
    )
    # The names go in afterwards, as Matplotlib leaves out one that starts with an underscore.
    legend = ax.legend([mark for mark, _ in entries], [""] * len(entries), frameon=False, fontsize="small", **place)
    for text, (_, name) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=shortened(name, _NAME), **_AS_TEXT)


def _legend_columns(entries: int) -> int:
    return max(1, -(-entries // _LEGEND_ROWS))
