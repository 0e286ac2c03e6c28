"""The part of a run's report that shows a reward recovered from demonstrations."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sparring.report.charts import axis_of
from sparring.report.text import shortened
from sparring.runs import Run
from sparring.stats import Figure
from sparring.tables.schema import ROW_NUMBER
from sparring.tables.table import Table, first_rows

_AGENTS_SHOWN, _SITUATIONS_SHOWN, _MOVES_SHOWN, _LEVELS_SHOWN = 4, 6, 10, 8


def reward_section(run: Run) -> dict[str, Any] | None:
    if not run.reward.exists():
        return None
    table, about = run.read_reward()
    counts = np.bincount(action := table.ids("action"), table["chosen"])
    shown = np.sort(np.argsort(-counts, kind="stable")[:_MOVES_SHOWN])
    actions, agents = table["action"][first_rows(action)[shown]].tolist(), [*dict.fromkeys(table["agent"])]
    charts = {"By move, in the demonstrated situations": _by_move(table, actions)}
    if "logged_reward" in table and np.nanmin(table["logged_reward"]) < np.nanmax(table["logged_reward"]):
        charts["By the data's own rewards, which training never read"] = _by_logged(table)
    weights = [row | {"figure": _interval(row)} for row in about["weights"]]
    return about | {
        "file": run.reward.name,
        "weights": weights,
        "axis": axis_of((row["figure"] for row in weights if row["figure"]), 0),
        "charts": [(title, figures, axis_of(figures.values(), 0)) for title, figures in charts.items()],
        "moves": actions,
        "situations": [row for a in agents[:_AGENTS_SHOWN] for row in _commonest(table.take(table["agent"] == a))],
    }


def _interval(row: Mapping[str, Any]) -> Figure | None:
    return None if row["stderr"] is None else Figure.normal(row["weight"], row["stderr"])


def _by_move(table: Table, actions: Sequence[str]) -> dict[str, Figure]:
    action, made = table["action"], table["chosen"] > 0
    return {
        f"{shortened(move)}, {where}": _spread(table, kept)
        for move in actions
        for where, rows in (("where made", made), ("where never made", ~made))
        if (kept := rows & (action == move)).any()
    }


def _by_logged(table: Table) -> dict[str, Figure]:
    """The actions that were made, in equal ranges of logged reward, each named by its mean."""
    logged = table["logged_reward"]
    level = np.rint((logged - (low := np.nanmin(logged))) / (np.nanmax(logged) - low) * (_LEVELS_SHOWN - 1))
    groups = [level == value for value in np.unique(level[np.isfinite(level)])]
    return {f"logged {logged[rows].mean():.3g}": _spread(table, rows) for rows in groups}


def _spread(table: Table, rows: Any) -> Figure:
    """The median reward, drawn as a mean is, with a bar from the 10th to the 90th percentile."""
    low, median, high = np.percentile(table["reward"][rows], [10, 50, 90]).tolist()
    return Figure(median, low, high)


def _commonest(table: Table) -> list[dict[str, Any]]:
    """Each with its `cells` by move, whose `shade` runs from 0 for the lowest reward there to 1 for the highest."""
    first, found = first_rows(situation := table.ids(ROW_NUMBER)), []
    for index in np.argsort(-table["visits"][first], kind="stable")[:_SITUATIONS_SHOWN]:
        own = table.take(situation == index)
        rows = own.with_columns({"shade": (own["reward"] - own["reward"].min()) / (np.ptp(own["reward"]) or 1)}).rows()
        found.append(rows[0] | {"cells": {row["action"]: row for row in rows}})
    return found
