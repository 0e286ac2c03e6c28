"""The part of a run's report that shows a reward recovered from demonstrations."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from sparring.report.plots import COLOURS, data_url
from sparring.runs import Run
from sparring.tables.columns import ROW_NUMBER
from sparring.tables.table import Table, first_rows

_AGENTS_SHOWN, _SITUATIONS_SHOWN, _MOVES_SHOWN, _LEVELS_SHOWN = 4, 8, 10, 8


def reward_section(run: Run) -> dict[str, Any] | None:
    """`charts` are drawn at half the page's width, and `maps` at all of it."""
    if not run.reward.exists():
        return None
    table, about = run.read_reward()
    charts = {"Weights, with 95% intervals": _weights(about["weights"])} if about["weights"] else {}
    if "logged_reward" in table and np.nanmin(table["logged_reward"]) < np.nanmax(table["logged_reward"]):
        charts["Demonstrated moves, by a logged reward that training never read"] = _against_logged(table)
    agents = [*dict.fromkeys(table["agent"])][:_AGENTS_SHOWN]
    maps = {f"{a}: the commonest situations": _situations(table.take(table["agent"] == a)) for a in agents}
    images = ({title: data_url(figure) for title, figure in some.items()} for some in (charts, maps))
    return about | dict(zip(("charts", "maps"), images, strict=True)) | {"file": run.reward.name}


def _weights(weights: Sequence[Mapping[str, Any]]) -> Figure:
    figure = Figure(figsize=(4.8, max(2.7, 0.3 * len(weights))), layout="constrained")
    axes, errors = figure.subplots(), [1.96 * (row["stderr"] or 0) for row in weights]
    colours = [COLOURS[-1 if row["stderr"] is None else 0] for row in weights]
    axes.barh(range(len(weights)), [row["weight"] for row in weights], 0.5, xerr=errors, color=colours, capsize=4)
    axes.set_yticks(range(len(weights)), [row["term"] for row in weights], parse_math=False)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _against_logged(table: Table) -> Figure:
    """The moves are sorted by logged reward into equal ranges, each shown at its mean."""
    made = table.take(np.repeat(np.arange(len(table)), table["chosen"]))
    logged, figure = made["logged_reward"], Figure(figsize=(4.8, 2.7), layout="constrained")
    level = np.rint((logged - logged.min()) / np.ptp(logged) * (_LEVELS_SHOWN - 1))
    groups, axes = [level == value for value in np.unique(level)], figure.subplots()
    low, middle, high = np.array([np.percentile(made["reward"][rows], [10, 50, 90]) for rows in groups]).T
    places = [logged[rows].mean() for rows in groups]
    axes.errorbar(places, middle, [middle - low, high - middle], fmt="o", color=COLOURS[0], capsize=3)
    axes.set(xlabel="logged reward", ylabel="recovered: median, 10% to 90%")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e6e6e6")
    return figure


def _situations(table: Table) -> Figure:
    """A cell has a move's reward, and in brackets how often it was made."""
    situation, move = table.ids(ROW_NUMBER), table.ids("action")
    first = first_rows(situation)
    rows = np.argsort(-table["visits"][first], kind="stable")[:_SITUATIONS_SHOWN]
    shown = np.isin(situation, rows)
    columns = np.sort(np.argsort(-np.bincount(move, shown * (table["chosen"] + 1e-3)), kind="stable")[:_MOVES_SHOWN])
    figure = Figure(figsize=(9.6, 0.5 + 0.38 * len(rows)), layout="constrained")
    axes, cells = figure.subplots(), np.full((len(rows), len(columns)), np.nan)
    for row in table.with_columns({"y": situation, "x": move}).take(shown & np.isin(move, columns)).rows():
        y, x = rows.tolist().index(row["y"]), columns.tolist().index(row["x"])
        cells[y, x] = row["reward"]
        axes.text(x, y, f"{row['reward']:.2f} ({row['chosen']})", ha="center", va="center", fontsize=8)
    axes.imshow(cells, cmap="Blues", alpha=0.6, aspect="auto", interpolation="none")
    labels = [_label(row) for row in table.take(first[rows]).rows()]
    axes.set_yticks(range(len(rows)), labels, fontsize=8, parse_math=False)
    moves = [name[:14] for name in table["action"][first_rows(move)[columns]]]
    axes.set_xticks(range(len(columns)), moves, fontsize=9, parse_math=False)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
    return figure


def _label(row: Mapping[str, Any]) -> str:
    text = f"Row {row[ROW_NUMBER]}" + (f": {row['observation']}" if row.get("observation") else " of the data")
    return textwrap.fill(text, 72, max_lines=2, placeholder=" ...")
