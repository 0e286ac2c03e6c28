"""A run's strategy, situation by situation, beside an equilibrium."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from sparring.core import registry
from sparring.core.built_in import CLASSES
from sparring.core.errors import SparringError
from sparring.core.io import read_json
from sparring.exact.graph import GameGraph
from sparring.games import Game, load_game
from sparring.games.adapters.openspiel import OpenSpielGame
from sparring.games.base import name_of, npcs_of, scoring_of
from sparring.policies import load_policy
from sparring.policies.tabular import Strategy
from sparring.runs import Run

_CARDS, _ACTIONS = 24, 12


def strategy_section(run: Run, games: Sequence[Game]) -> list[dict[str, Any]]:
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


def solvable_games(config: Mapping[str, Any]) -> Iterator[Game]:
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
    for agent, seen in sorted(situations[:_CARDS]):
        own, solved = learnt[agent][seen], equilibrium.get(agent, {}).get(seen, {})
        likeliest = set(sorted(own, key=own.__getitem__, reverse=True)[:_ACTIONS])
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
