"""Learning curves, and other charts."""

import base64
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sparring.runs.intervals import Estimate

Rows = Sequence[Mapping[str, Any]]
_COLOURS = ("#2f6db3", "#d9822b", "#3a9679", "#a1569c", "#7a7a7a")
_DASHES = ("-", "--", ":", "-.")
# Which metrics share a chart, in order of interest. The first group of a pattern is the game, if it is named.
_CHARTS = {
    r"(.+/)?exploitability": "Exploitability (exact; 0 is an equilibrium)",
    r"(.+/)?normalized_return": "Return, from uniform play (0) to the expert (1)",
    r"(.+/)?expert_kl": "Divergence from the expert (nats)",
    r"(.+/)?weight/.+": "Weights of the reward's terms",
    r"(.+/)?held_out_logprob": "Log-probability of held-out moves",
    r"(?!.*game/)(.+/)?value/.+": "Return (exact)",
    r"(.+/)?vs_self/return(?:/.+)?": "Return in evaluation",
    r"(.+/)?vs_(?!self/)(.+)/return(?:/.+)?": "Return against {}",
    r"(?!.*vs_)(.+/)?return/.+": "Return in training",
    r"()pool/rating": "Rating in the pool (Elo scale)",
    r"(?!.*vs_)(.+/)?game/(.+)": "{} in training",
    r"()failed_episodes": "Failed episodes",
    r"(.+/)?entropy": "Entropy per decision (nats)",
    r"()invalid_rate": "Share of invalid moves",
    r"(.+/)?value_loss": "The critic's loss",
    r"(.+/)?kl": "Divergence from the starting policy",
}


def charts(rows: Rows) -> dict[str, list[str]]:
    """Each chart's title, with the metrics that it shows. One that is 0 throughout is left out."""
    names = dict.fromkeys(name for row in rows for name in row)
    found: dict[str, list[str]] = {}
    for pattern, title in _CHARTS.items():
        for name in names:
            if match := re.fullmatch(pattern, name):
                game = f"{match[1][:-1]}: " if match[1] else ""
                found.setdefault(game + title.format(*match.groups()[1:]), []).append(name)
    return {title: shown for title, shown in found.items() if any(row.get(n) for row in rows for n in shown)}


def curves(rows: Rows, names: Sequence[str]) -> str:
    """A chart of these metrics against the update, as a data URL."""
    figure, axes = _chart()
    for index, name in enumerate(names):
        label = name.rpartition("/")[2].replace("return", "all seats")
        _line(axes, {row["update"]: row[name] for row in rows if name in row}, index, label)
    if all(row.get(name, 0) >= 0 for row in rows for name in names) and not re.search("return|value/", names[0]):
        axes.set_ylim(bottom=0)
    if len(names) > 1:
        axes.legend(frameon=False, fontsize=9)
    return _data_url(figure)


def bands(named: Mapping[str, Mapping[int, Estimate]]) -> str:
    """A chart of these means against the update, each in the band of its interval, as a data URL."""
    figure, axes = _chart(legend_rows=len(named))
    for index, (name, curve) in enumerate(named.items()):
        colour = _line(axes, {update: point.mean for update, point in curve.items()}, index, name)
        if bounded := [(update, point.low, point.high) for update, point in curve.items() if point.low is not None]:
            updates, low, high = zip(*bounded, strict=True)
            axes.fill_between(updates, low, high, color=colour, alpha=0.15, linewidth=0)
    figure.legend(loc="outside lower left", frameon=False, fontsize=9)
    return _data_url(figure)


def ranges(named: Mapping[str, Mapping[str, Sequence[float]]], x: str, y: str) -> str:
    """A chart of each name's (low, middle, high) by category, as a data URL."""
    (figure, axes), categories = _chart(), [*dict.fromkeys(key for own in named.values() for key in own)]
    for index, (name, own) in enumerate(item for item in named.items() if item[1]):
        places = [categories.index(key) + 0.4 * (index + 0.5) / len(named) - 0.2 for key in own]
        (low, middle, high), colour = zip(*own.values(), strict=True), _COLOURS[index % len(_COLOURS)]
        axes.vlines(places, low, high, color=colour)
        axes.plot(places, middle, "o", markersize=4, color=colour, label=name.replace("$", r"\$"))
    axes.axhline(0, color=_COLOURS[-1], linewidth=0.6)
    axes.set_xticks(range(len(categories)), categories, parse_math=False, rotation=30 * (len(categories) > 6))
    axes.set(xlabel=x, ylabel=y, xlim=(-0.5, max(len(categories), 1) - 0.5))
    if len(named) > 1:
        figure.legend(loc="outside upper right", ncols=2, frameon=False, fontsize=9)
    return _data_url(figure)


def _chart(legend_rows: int = 0) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.8, 2.7 + 0.19 * legend_rows), layout="constrained")
    axes = figure.subplots()
    axes.set_xlabel("update")
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e6e6e6")
    return figure, axes


def _line(axes: Axes, values: Mapping[int, float], index: int, label: str) -> str:
    """Draw the line with this number, and return its colour. Once the colours run out, the dashes change."""
    lap, place = divmod(index, len(_COLOURS))
    style: dict[str, Any] = {"color": _COLOURS[place], "linestyle": _DASHES[lap % len(_DASHES)], "linewidth": 1.3}
    marker = "." if len(values) < 40 else ""
    axes.plot(list(values), list(values.values()), marker=marker, label=label.replace("$", r"\$"), **style)
    return _COLOURS[place]


def _data_url(figure: Figure) -> str:
    figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
