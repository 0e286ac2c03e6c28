"""The report of a run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tomli_w

from sparring.errors import SparringError
from sparring.exact.graph import GameGraph
from sparring.files import read_json
from sparring.games import Game
from sparring.games.interface import cast_of, name_of, scoring_of
from sparring.policies import load_policy
from sparring.policies.loading import MAIN
from sparring.policies.table import Strategy
from sparring.report import plots
from sparring.report.reward import reward_section
from sparring.report.template import write_page
from sparring.runs import Run
from sparring.tables import Steps

_EPISODES_SHOWN = 6
_TURNS_SHOWN = 60
_SITUATIONS_SHOWN = 40


def write_report(run: Run, trained_on: Sequence[Game]) -> None:
    config, rows = run.config(), run.metrics()
    games = {name_of(game): game for game in trained_on}
    saved = run.checkpoint().strategies
    strategies = read_json(saved)["games"] if saved.exists() else {}
    roles = config.get("roles", {}).values()
    trained = {agent: role["train"] for role in roles for agent in role["agents"]}
    learnt = {
        name: {agent: own for agent, own in strategies[name].items() if trained.get(agent, agent not in cast_of(game))}
        for name, game in games.items()
        if name in strategies
    }
    write_page(
        run,
        "run.html",
        games=list(games),
        config=config,
        config_text=tomli_w.dumps(config),
        first=rows[0],
        last=rows[-1],
        best=run.best(),
        charts={title: plots.curves(rows, names) for title, names in plots.charts(rows).items()},
        strategies=[_compare(games[name], strategy) for name, strategy in learnt.items()],
        reward=reward_section(run),
        episodes=_episodes(run),
        main=MAIN,
        turns_shown=_TURNS_SHOWN,
    )


def _compare(game: Game, learnt: Strategy) -> dict[str, Any]:
    """The learnt strategy beside an equilibrium, earliest situations first."""
    equilibrium = _equilibrium(game)
    situations: list[dict[str, Any]] = [
        {"agent": agent, "observation": seen, "learnt": moves, "equilibrium": equilibrium.get(agent, {}).get(seen)}
        for agent, rows in learnt.items()
        for seen, moves in rows.items()
    ]
    situations.sort(key=lambda row: (len(row["observation"]) // 20, -len(row["learnt"]), row["agent"]))
    shown = sorted(situations[:_SITUATIONS_SHOWN], key=lambda row: (row["agent"], row["observation"]))
    return {"game": name_of(game), "rows": shown, "total": len(situations), "solved": bool(equilibrium)}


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


def _episodes(run: Run) -> list[list[dict[str, Any]]]:
    """The first episode of each of the first few groups in the last batch."""
    if not (files := run.step_files()):
        return []
    steps = Steps.read(files[-1])
    episode, group = steps.ids("group", "episode"), steps.ids("group")
    shown = [episode[np.argmax(group == index)] for index in range(min(_EPISODES_SHOWN, group.max() + 1))]
    return [steps.take(episode == index).rows() for index in shown]
