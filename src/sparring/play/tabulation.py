"""From played episodes to the step and result tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from sparring.errors import SparringError
from sparring.play.episode import Episode
from sparring.tables import Results, Steps
from sparring.tables.results import USAGE
from sparring.tables.table import from_rows

_NO_STEPS = pa.table({"episode": pa.array([], pa.int64()), "reward": pa.array([], pa.float64())})


@dataclass(frozen=True)
class Played:
    """What some episodes gave: a row per decision, and a row per agent and episode."""

    steps: Steps
    results: Results

    @property
    def returns(self) -> dict[str, float]:
        """Each agent's mean return, over the episodes that did not fail."""
        return {agent: results.mean_return() for agent, results in self.results.split("agent").items()}


def tabulate(episodes: Sequence[Episode]) -> Played:
    return Played(Steps(_step_table(episodes)), Results([row for episode in episodes for row in _results(episode)]))


def _step_table(episodes: Sequence[Episode]) -> pa.Table:
    if not (rows := [row for episode in episodes for row in episode.rows]):
        return _NO_STEPS
    table = from_rows(rows)
    # Equal decisions are one object, so a long prompt is converted once however many rows hold it.
    extras = [columns for episode in episodes for columns in episode.columns]
    distinct = {id(columns): columns for columns in extras}
    place = {key: index for index, key in enumerate(distinct)}
    source, order = from_rows(list(distinct.values())), pa.array([place[id(columns)] for columns in extras])
    for name in source.column_names:
        if name in table.column_names:
            raise SparringError(f"A policy cannot add the column {name!r}, which every row already has.")
        table = table.append_column(name, source[name].take(order))
    return table


def _results(episode: Episode) -> list[dict[str, Any]]:
    results: dict[str, dict[str, Any]] = {
        agent: {
            **episode.metrics,
            **episode.about,
            "seed": episode.plan.group_seed,
            "agent": agent,
            "policy": episode.plan.seats[agent][0],
            "return": None if episode.failed else total,
            "outcome": episode.outcome,
            **({"reason": episode.reason} if episode.reason else {}),
            "decisions": 0,
            "invalid_moves": 0,
            "prompt_tokens": 0,
            "response_tokens": 0,
        }
        for agent, total in episode.returns.items()
    }
    for row, columns in zip(episode.rows, episode.columns, strict=True):
        _count(results[row["agent"]], row, columns)
    return list(results.values())


def _count(result: dict[str, Any], row: Mapping[str, Any], columns: Mapping[str, Any]) -> None:
    """A local model's row has the tokens themselves, and an API's row has their numbers."""
    result["decisions"] += 1
    result["invalid_moves"] += row["invalid"]
    result["prompt_tokens"] += len(columns.get("prompt_tokens", ())) or columns.get("input_tokens") or 0
    result["response_tokens"] += len(columns.get("tokens", ())) or columns.get("output_tokens") or 0
    for name in USAGE:
        if columns.get(name) is not None:
            result[name] = result.get(name, 0) + columns[name]
