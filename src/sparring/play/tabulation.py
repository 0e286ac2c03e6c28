"""Builds the step and result tables from played episodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparring.core.errors import SparringError
from sparring.games.base import GameInfo, npcs_of, players_of
from sparring.play.episode import Episode
from sparring.results import Chart, Result, Rows, columns_of
from sparring.stats import Figure
from sparring.tables import Results, Steps
from sparring.tables.prefixes import GROWING_LISTS, shared_lists
from sparring.tables.results import BOUNDS, CUT_BY, USAGE, returns_chart
from sparring.tables.table import from_rows
from sparring.tables.task_fields import EPISODE_METRICS, TASK_FIELDS, metrics_text

NO_STEPS = pa.table({"episode": pa.array([], pa.int64()), "reward": pa.array([], pa.float64())})


@dataclass(frozen=True)
class Played(Result):
    """The tables of some episodes: `steps` has a row per decision, and `results` one per agent and episode.

    Attributes:
        cast: The non-player agents, such as a simulated user. They have rows, but no entry in `returns`.
    """

    steps: Steps
    results: Results
    cast: tuple[str, ...] = ()

    @property
    def returns(self) -> dict[str, float]:
        """Each player's mean return, over the episodes that did not fail."""
        agents = self.results.split("agent")
        return {agent: results.mean_return() for agent, results in agents.items() if agent not in self.cast}

    def _figures(self) -> dict[str, Figure]:
        return {agent: own for agent, own in self.results.returns_by("agent").items() if agent not in self.cast}

    def _facts(self) -> dict[str, Any]:
        returns = {agent: figure.mean for agent, figure in self._figures().items()}
        return {"episodes": self.results.outcomes(), "returns": returns}

    def _rows(self) -> Rows:
        return [{"agent": agent, **columns_of(figure, "return")} for agent, figure in self._figures().items()]

    def _charts(self) -> dict[str, Chart]:
        figures = self._figures()
        return {"agent": returns_chart(figures, "agent")} if figures else {}


def tabulate(episodes: Sequence[Episode], *, steps: bool = True, whole: bool = False) -> Played:
    """The tables of ended episodes. With `whole`, one that failed or was forfeited before any decision has a row."""
    results = Results([row for episode in episodes for row in _results(episode)])
    return Played(Steps(_step_table(episodes if steps else (), whole=whole)), results)


def rows_of(steps: Steps, policy: str) -> tuple[Steps, NDArray[np.bool_]]:
    """One policy's rows in episodes that did not fail, without the columns that only others fill; and which rows."""
    if "policy" not in steps:
        return steps, np.zeros(0, bool)
    rows = pc.equal(steps.arrow["policy"], policy).to_numpy() & ~steps.in_failed_episode()
    if rows.all():
        return steps, rows
    own = steps.take(rows)
    empty = [name for name in own.arrow.column_names if own.arrow[name].null_count == len(own) and name != "action"]
    return own.without(*empty) if len(own) else own, rows


def merged(parts: Sequence[Steps]) -> Steps:
    """The rows of several policies, back in the order of play."""
    if len(parts) == 1:
        return parts[0]
    steps = Steps.joined(parts)
    return steps.take(np.lexsort((steps["turn"], steps["episode"])))


def _step_table(episodes: Sequence[Episode], *, whole: bool) -> pa.Table:
    rows: list[dict[str, Any]] = []
    extras: list[Mapping[str, Any]] = []
    for episode in episodes:
        added = _without_decision(episode) if whole else []
        rows += _with_explanation(episode.rows + added, episode)
        extras += episode.columns + [{}] * len(added)
    if not rows:
        return NO_STEPS
    if {type(row["action"]) for row in rows} >= {str, tuple}:  # one column cannot hold both
        rows = [row | {"action": str([*row["action"]])} if type(row["action"]) is tuple else row for row in rows]
    table = from_rows(rows)
    # Equal decisions are one object, so a long prompt is converted once however many rows hold it.
    distinct = {id(columns): columns for columns in extras}
    place = {key: index for index, key in enumerate(distinct)}
    order = pa.array([place[id(columns)] for columns in extras])
    for name in dict.fromkeys(chain.from_iterable(distinct.values())):
        if name in table.column_names:
            raise SparringError(f"A policy cannot add the column {name!r}, which every row already has.")
        column = None
        if name in GROWING_LISTS:
            trajectories = [(row["episode"], row["agent"]) for row in rows]
            column = shared_lists([columns.get(name) for columns in extras], trajectories)
        if column is None:
            column = pa.array([columns.get(name) for columns in distinct.values()]).take(order)
        table = table.append_column(name, column)
    return table


def _explanation(episode: Episode) -> dict[str, str]:
    """The columns that say what the task was, and what the return is made of."""
    texts = {TASK_FIELDS: episode.task_fields, EPISODE_METRICS: metrics_text(episode.metrics)}
    return {name: text for name, text in texts.items() if text}


def _with_explanation(rows: list[dict[str, Any]], episode: Episode) -> list[dict[str, Any]]:
    """It stands on one row only, however long the episode: a player's first, as training drops a simulated user's."""
    if rows and (explanation := _explanation(episode)):
        npcs = npcs_of(episode.spec.game)
        first = next((place for place, row in enumerate(rows) if row["agent"] not in npcs), 0)
        rows[first] = rows[first] | explanation
    return rows


def _without_decision(episode: Episode) -> list[dict[str, Any]]:
    rows = episode.unanswered
    if episode.failed and not rows and not episode.rows:
        agent = players_of(episode.spec.game)[0]
        first = {"agent": agent, "tick": 0, "policy": episode.spec.label_of(agent), "observation": "", "action": None}
        flags = {"truncated": False, "invalid": False, "failed": True, "error": episode.reason}
        rows = [episode.about | first | flags]
    return [
        row | {"turn": turn, "reward": episode.earned[row["agent"]], "terminated": not episode.failed}
        for turn, row in enumerate(rows, len(episode.rows))
    ]


def bounds_of(game: GameInfo) -> dict[str, float]:
    """The result columns that hold its `return_bounds`, if it has any."""
    bounds = game.return_bounds
    return dict(zip(BOUNDS, map(float, bounds), strict=True)) if bounds else {}


def _results(episode: Episode) -> list[dict[str, Any]]:
    game = GameInfo(episode.spec.game)
    of_game, explanation = {"scoring": game.scoring, **bounds_of(game)}, _explanation(episode)
    results: dict[str, dict[str, Any]] = {
        agent: {
            **episode.metrics,
            **episode.about,
            "seed": episode.spec.group_seed,
            **of_game,
            "agent": agent,
            "seat": seat,
            "policy": episode.spec.label_of(agent),
            "return": None if episode.failed else total,
            "outcome": episode.outcome,
            **({"reason": episode.reason} if episode.reason else {}),
            **({"undecided": True} if episode.undecided else {}),
            "decisions": 0,
            "invalid_moves": 0,
            "input_tokens": 0,
            "output_tokens": 0,
            **explanation,
        }
        for seat, (agent, total) in enumerate(episode.returns.items())
    }
    for row, columns in zip(episode.rows, episode.columns, strict=True):
        _count(results[row["agent"]], row, columns)
    return list(results.values())


def _count(result: dict[str, Any], row: Mapping[str, Any], columns: Mapping[str, Any]) -> None:
    """Add a row to its agent's totals. A local model's row has the tokens themselves, and an API's their numbers."""
    result["decisions"] += 1
    result["invalid_moves"] += row["invalid"]
    result["input_tokens"] += len(columns.get("prompt_tokens", ())) or columns.get("input_tokens") or 0
    result["output_tokens"] += len(columns.get("tokens", ())) or columns.get("output_tokens") or 0
    for name in USAGE:
        if columns.get(name) is not None:
            result[name] = result.get(name, 0) + columns[name]
    if columns.get("cached"):
        result["cached_replies"] = result.get("cached_replies", 0) + 1
    if columns.get("finish_reason") == "length":
        name = CUT_BY["max_tokens" if "cost" in columns else "max_new_tokens"]
        result[name] = result.get(name, 0) + 1
