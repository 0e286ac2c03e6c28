"""The reward that a run recovered from demonstrations: its weights, its spread, and its commonest situations."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sparring.report.charts import axis_of
from sparring.report.text import shortened
from sparring.runs import Run
from sparring.stats import Figure
from sparring.tables.schema import ROW_NUMBER
from sparring.tables.table import Table, first_rows

_AGENTS, _STATES, _ACTIONS, _LEVELS = 4, 6, 10, 8


def reward_section(run: Run) -> dict[str, Any] | None:
    """The reward that was recovered from demonstrations, if there is one."""
    if not run.reward.exists():
        return None
    table, about = run.read_reward()
    action = table.ids("action")
    counts = np.bincount(action, table["chosen"])
    shown = np.sort(np.argsort(-counts, kind="stable")[:_ACTIONS])
    actions, agents = table["action"][first_rows(action)[shown]].tolist(), [*dict.fromkeys(table["agent"])]
    charts = {"By action, in the demonstrated situations": _by_action(table, actions)}
    if "logged_reward" in table and np.nanmin(table["logged_reward"]) < np.nanmax(table["logged_reward"]):
        charts["By the data's own rewards, which training never read"] = _by_logged(table)
    weights = [row | {"figure": _interval(row)} for row in about["weights"]]
    return about | {
        "file": run.reward.name,
        "weights": weights,
        "axis": axis_of((row["figure"] for row in weights if row["figure"]), 0),
        "charts": [(title, figures, axis_of(figures.values(), 0)) for title, figures in charts.items()],
        "actions": actions,
        "situations": [row for a in agents[:_AGENTS] for row in _commonest(table.take(table["agent"] == a))],
    }


def _interval(row: Mapping[str, Any]) -> Figure | None:
    return None if row["stderr"] is None else Figure.normal(row["weight"], row["stderr"])


def _by_action(table: Table, actions: Sequence[str]) -> dict[str, Figure]:
    column, taken = table["action"], table["chosen"] > 0
    selections = {
        f"{shortened(action)}, {where}": rows & (column == action)
        for action in actions
        for where, rows in (("where taken", taken), ("where never taken", ~taken))
    }
    return {label: _spread(table, rows) for label, rows in selections.items() if rows.any()}


def _by_logged(table: Table) -> dict[str, Figure]:
    """The actions that were made, in equal ranges of logged reward, each named by its mean."""
    logged = table["logged_reward"]
    low, high = np.nanmin(logged), np.nanmax(logged)
    level = np.rint((logged - low) / (high - low) * (_LEVELS - 1))
    groups = [level == value for value in np.unique(level[np.isfinite(level)])]
    return {f"logged {logged[rows].mean():.3g}": _spread(table, rows) for rows in groups}


def _spread(table: Table, rows: Any) -> Figure:
    """The median reward, drawn as a mean is, with a bar from the 10th to the 90th percentile."""
    low, median, high = np.percentile(table["reward"][rows], [10, 50, 90]).tolist()
    return Figure(median, low, high)


def _commonest(table: Table) -> list[dict[str, Any]]:
    """The commonest states, with `cells` by action, whose `shade` runs from 0 (lowest reward) to 1 (highest)."""
    situation = table.ids(ROW_NUMBER)
    first, found = first_rows(situation), []
    for index in np.argsort(-table["visits"][first], kind="stable")[:_STATES]:
        own = table.take(situation == index)
        rows = own.with_columns({"shade": (own["reward"] - own["reward"].min()) / (np.ptp(own["reward"]) or 1)}).rows()
        found.append(rows[0] | {"cells": {row["action"]: row for row in rows}})
    return found
