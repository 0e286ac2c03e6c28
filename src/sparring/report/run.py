"""The page of a run, which may still be training: its curves, its strategy beside an equilibrium, and its reward."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import tomli_w

from sparring.core import registry
from sparring.core.built_in import CLASSES
from sparring.core.errors import SparringError, cause_of
from sparring.core.io import read_json
from sparring.exact.graph import GameGraph
from sparring.games import Game, load_game
from sparring.games.adapters.openspiel import OpenSpielGame
from sparring.games.base import name_of, npcs_of, scoring_of
from sparring.policies import load_policy
from sparring.policies.tabular import Strategy
from sparring.report import alarms
from sparring.report.charts import axis_of
from sparring.report.metrics import Rows, logged_numbers, metric_charts
from sparring.report.page import Page
from sparring.report.text import counted, number, shortened
from sparring.report.viewer import CreditedEpisodes, viewer
from sparring.runs import Run
from sparring.stats import Figure
from sparring.tables import Steps
from sparring.tables.schema import ROW_NUMBER
from sparring.tables.table import Table, first_rows

_Part = TypeVar("_Part")
_TRIES = 3
_STRATEGY_ROWS, _STRATEGY_ACTIONS = 24, 12
_REWARD_AGENTS, _REWARD_STATES, _REWARD_ACTIONS, _REWARD_LEVELS = 4, 6, 10, 8


def write_report(run: Run, trained_on: Sequence[Game]) -> None:
    """Write a run's report when training ends. A fault in it is only a warning, as the run is saved."""
    try:
        _page(run, trained_on, seed=0).refresh(run.report)
    except Exception as error:
        logging.getLogger("sparring").warning(
            "The run is saved, but its report is not: %s Try again with: sparring report %s", cause_of(error), run.path
        )


def run_so_far(run: Run, seed: int) -> Page:
    config = run.config()
    finished = run.finished(config["updates"])  # asked first, as it may finish while the page is made
    return replace(_page(run, [*_solvable_games(config)], seed), snapshot=not finished)


def _page(run: Run, games: Sequence[Game], seed: int) -> Page:
    config, rows, unread = run.config(), logged_numbers(run), list[alarms.Alarm]()
    batches = _retried(lambda: _batches(run, config), unread) or {}
    best = _retried(run.best, unread)
    cause = next(filter(None, (batch.commonest_error() for batch in batches.values())), None)
    source = f"From update{'s' if len(batches) > 1 else ''} {' and '.join(map(str, batches))}."
    content = {
        "charts": metric_charts(rows),
        "strategies": _retried(lambda: _strategies(run, games), unread) or [],
        "reward": _retried(lambda: _reward_section(run), unread),
        "viewer": viewer([*batches.values()], seed, source) if batches else None,
        "config": tomli_w.dumps(_shown(config)).splitlines(),
    }
    return Page(
        kind="run",
        title=run.path.resolve().name,
        summary=_summary(config, rows),
        facts=_headlines(config, rows) | ({"Best checkpoint": str(best.update)} if best else {}),
        alarms=[*alarms.of_training(rows, config, cause), *dict.fromkeys(unread)],
        content=content,
    )


def _shown(config: Mapping[str, Any]) -> dict[str, Any]:
    """Without an empty list of opponents, which would puzzle one who trains on a task."""
    evaluate = {key: value for key, value in config.get("evaluate", {}).items() if value or key != "opponents"}
    return {**config, "evaluate": evaluate}


def _retried(read: Callable[[], _Part], unread: list[alarms.Alarm]) -> _Part | None:
    """Training deletes old files as it goes, so a read that fails is tried again. Damage costs only one part."""
    for _ in range(_TRIES - 1):
        with suppress(SparringError):
            return read()
    try:
        return read()
    except SparringError as error:
        unread.append(alarms.Alarm("A part of this page is missing", str(error)))
        return None


def _batches(run: Run, config: Mapping[str, Any]) -> dict[int, CreditedEpisodes]:
    """The first and the last that are stored, by their update."""
    files, learner = run.step_files(), config.get("learner")
    # Where every role has its own learner, a resume writes the unused default here, as a bare name.
    estimator = _kind(learner.get("estimator", learner)) if isinstance(learner, dict) else "each role's learner"
    tables = {int(file.stem): Steps.read(file) for file in dict.fromkeys(files[:1] + files[-1:])}
    return {update: CreditedEpisodes(steps, estimator) for update, steps in tables.items() if len(steps)}


def _summary(config: Mapping[str, Any], rows: Rows) -> str:
    policy, games = config.get("policy", {}), config.get("game", [])
    who = policy.get("model") or _kind(policy) or " and ".join(config.get("roles", ()))
    where = ", ".join(map(_kind, games if isinstance(games, list) else [games])) or "its data"
    batch = f", {counted(config['episodes'], 'episode')} in each update" if rows and "decisions" in rows[-1] else ""
    segment = f", {config['segment']} steps at a time" if config.get("segment") else ""
    return f"{who} on {where}{batch}{segment}, seed {config['seed']}."


def _kind(spec: Any) -> str:
    return shortened(spec.get("name") or spec.get("kind", "") if isinstance(spec, dict) else spec)


def _headlines(config: Mapping[str, Any], rows: Rows) -> dict[str, str]:
    facts, done = {}, rows[-1]["update"] if rows else 0
    scored = [row for row in rows if "score" in row]
    if scored:
        first, last = scored[0], scored[-1]
        name = "exploitability" if all(row.get("exploitability") == -row["score"] for row in scored) else "score"
        facts[f"{name.capitalize()}, from {number(round(first[name], 4))}"] = number(last[name])
    return facts | {"Updates" + (f", of {config['updates']:,}" if done < config["updates"] else ""): f"{done:,}"}


def _strategies(run: Run, games: Sequence[Game]) -> list[dict[str, Any]]:
    """The strategy in each game that was evaluated exactly, with an equilibrium if it is among `games`."""
    if not run.checkpoints() or not (saved := run.checkpoint().strategies).exists():
        return []
    config, by_name = run.config(), {name_of(game): game for game in games}
    trained = {agent: role["train"] for role in config.get("roles", {}).values() for agent in role["agents"]}
    found = []
    for name, strategy in read_json(saved)["games"].items():
        game = by_name.get(name)
        npcs = npcs_of(game) if game else {}
        learnt = {agent: own for agent, own in strategy.items() if trained.get(agent, agent not in npcs)}
        found.append({"game": name} | _side_by_side(learnt, _equilibrium(game) if game else {}))
    return found


def _solvable_games(config: Mapping[str, Any]) -> Iterator[Game]:
    """Those of a run that are OpenSpiel's, the only kind that CFR solves. Loading another could run a user's code."""
    specs = config.get("game", [])
    for spec in specs if isinstance(specs, list) else [specs]:
        with suppress(SparringError):
            target = CLASSES["game"].get(spec.get("kind", "") if isinstance(spec, dict) else spec)
            if target and issubclass(registry.load_object(target), OpenSpielGame):
                yield load_game(spec)


def _side_by_side(learnt: Strategy, equilibrium: Strategy) -> dict[str, Any]:
    """The earliest situations, which have the shortest observations and the most actions."""
    situations = [(agent, seen) for agent, rows in learnt.items() for seen in rows]

    def lateness(situation: tuple[str, str]) -> tuple[int, int, str]:
        agent, seen = situation
        return len(seen) // 20, -len(learnt[agent][seen]), agent

    situations.sort(key=lateness)
    rows = []
    for agent, seen in sorted(situations[:_STRATEGY_ROWS]):
        own, solved = learnt[agent][seen], equilibrium.get(agent, {}).get(seen, {})
        likeliest = set(sorted(own, key=own.__getitem__, reverse=True)[:_STRATEGY_ACTIONS])
        actions = [(action, chance, solved.get(action, 0)) for action, chance in own.items() if action in likeliest]
        rows.append({"agent": agent, "observation": seen, "actions": actions, "more": len(own) - len(actions)})
    return {"rows": rows, "total": len(situations), "solved": bool(equilibrium)}


def _equilibrium(game: Game) -> Strategy:
    """Empty where CFR cannot solve the game, or has no guarantee of finding an equilibrium."""
    if len(game.agents) != 2 or scoring_of(game) not in ("win-loss", "margin"):
        return {}
    try:
        solver = load_policy("cfr", game)
    except SparringError:
        return {}
    graph = GameGraph(game)
    return graph.strategy(graph.profile(dict.fromkeys(game.agents, solver)))


def _reward_section(run: Run) -> dict[str, Any] | None:
    """The reward that was recovered from demonstrations, if there is one."""
    if not run.reward.exists():
        return None
    table, about = run.read_reward()
    action = table.ids("action")
    counts = np.bincount(action, table["chosen"])
    shown = np.sort(np.argsort(-counts, kind="stable")[:_REWARD_ACTIONS])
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
        "situations": [row for a in agents[:_REWARD_AGENTS] for row in _commonest(table.take(table["agent"] == a))],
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
    level = np.rint((logged - low) / (high - low) * (_REWARD_LEVELS - 1))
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
    for index in np.argsort(-table["visits"][first], kind="stable")[:_REWARD_STATES]:
        own = table.take(situation == index)
        rows = own.with_columns({"shade": (own["reward"] - own["reward"].min()) / (np.ptp(own["reward"]) or 1)}).rows()
        found.append(rows[0] | {"cells": {row["action"]: row for row in rows}})
    return found
