"""The part of a run's report that shows a reward recovered from demonstrations."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sparring.report import plots
from sparring.runs import Run
from sparring.tables.columns import ROW_NUMBER
from sparring.tables.table import Table, first_rows

_AGENTS_SHOWN, _SITUATIONS_SHOWN, _MOVES_SHOWN, _LEVELS_SHOWN = 4, 6, 10, 8
_SPREAD = "median, 10% to 90%"


def reward_section(run: Run) -> dict[str, Any] | None:
    if not run.reward.exists():
        return None
    table, about = run.read_reward()
    counts = np.bincount(move := table.ids("action"), table["chosen"])
    shown = np.sort(np.argsort(-counts, kind="stable")[:_MOVES_SHOWN])
    moves, agents = table["action"][first_rows(move)[shown]].tolist(), [*dict.fromkeys(table["agent"])]
    charts = {"Weights, with 95% intervals": _weights(about["weights"])} if about["weights"] else {}
    charts["Recovered reward by move, in the demonstrated situations"] = _by_move(table, moves)
    if "logged_reward" in table and np.nanmin(table["logged_reward"]) < np.nanmax(table["logged_reward"]):
        charts["Recovered reward by the data's own rewards, which training never read"] = _by_logged(table)
    situations = [row for a in agents[:_AGENTS_SHOWN] for row in _commonest(table.take(table["agent"] == a))]
    return about | {"file": run.reward.name, "charts": charts, "moves": moves, "situations": situations}


def _weights(weights: Sequence[Mapping[str, Any]]) -> str:
    named: dict[str, dict[str, Any]] = {}
    for row in (row for row in weights if row["stderr"] is not None):
        interval = row["weight"] + row["stderr"] * np.array([-1.96, 0, 1.96])
        named.setdefault(", ".join(row["agents"]), {})[row["term"]] = interval
    return plots.ranges(named, "term", "weight")


def _by_move(table: Table, moves: Sequence[str]) -> str:
    action, made = table["action"], table["chosen"] > 0
    named = {
        name: {move: _spread(table, kept) for move in moves if (kept := rows & (action == move)).any()}
        for name, rows in (("where it was made", made), ("where it never was", ~made))
    }
    return plots.ranges(named, "move", _SPREAD)


def _by_logged(table: Table) -> str:
    """The moves that were made, in equal ranges of logged reward, each named by its mean."""
    logged = table["logged_reward"]
    level = np.rint((logged - (low := np.nanmin(logged))) / (np.nanmax(logged) - low) * (_LEVELS_SHOWN - 1))
    groups = [level == value for value in np.unique(level[np.isfinite(level)])]
    spreads = {f"{logged[rows].mean():.3g}": _spread(table, rows) for rows in groups}
    return plots.ranges({"": spreads}, "mean logged reward", _SPREAD)


def _spread(table: Table, rows: Any) -> Any:
    return np.percentile(table["reward"][rows], [10, 50, 90])


def _commonest(table: Table) -> list[dict[str, Any]]:
    """Each with its `cells` by move, whose `shade` runs from 0 for the lowest reward there to 1 for the highest."""
    first, found = first_rows(situation := table.ids(ROW_NUMBER)), []
    for index in np.argsort(-table["visits"][first], kind="stable")[:_SITUATIONS_SHOWN]:
        own = table.take(situation == index)
        rows = own.with_columns({"shade": (own["reward"] - own["reward"].min()) / (np.ptp(own["reward"]) or 1)}).rows()
        found.append(rows[0] | {"cells": {row["action"]: row for row in rows}})
    return found
