"""A run's strategy, situation by situation, beside an equilibrium."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from sparring.core import registry
from sparring.core.built_in import CLASSES
from sparring.core.errors import SparringError
from sparring.core.io import read_json
from sparring.exact.graph import GameGraph
from sparring.exact.values import reach_of
from sparring.games import Game, load_game
from sparring.games.base import name_of, npcs_of, scoring_of
from sparring.policies import load_policy
from sparring.policies.tabular import Strategy
from sparring.runs import Run
from sparring.tables.table import Floats, sum_by

Reach = Mapping[tuple[str, str], float]  # by agent and observation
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
        found.append({"game": name} | _side_by_side(learnt, *_against_equilibrium(game, learnt) if game else ({}, {})))
    return found


def solvable_games(config: Mapping[str, Any]) -> Iterator[Game]:
    """Those of a run that are ours and can be enumerated. Another, or a non-player agent, could run a user's code."""
    specs = config.get("game", [])
    for spec in specs if isinstance(specs, list) else [specs]:
        with suppress(SparringError):
            target = CLASSES["game"].get(spec.get("kind", "") if isinstance(spec, dict) else spec)
            if target and hasattr(registry.load_object(target), "starts") and not npcs_of(game := load_game(spec)):
                yield game


def _side_by_side(learnt: Strategy, equilibrium: Strategy, reach: Reach) -> dict[str, Any]:
    """The largest departures from the equilibrium, or without one the earliest situations.

    A departure is the chance of getting to a situation, times the share of the probability that is put elsewhere than
    the equilibrium puts it (the total variation distance). So what is never reached cannot crowd out what matters.
    """
    rows: list[dict[str, Any]] = []
    for agent, situations in learnt.items():
        for seen, own in situations.items():
            solved = equilibrium.get(agent, {}).get(seen, {})
            distance = sum(max(chance - solved.get(action, 0), 0) for action, chance in own.items())
            reached = reach.get((agent, seen), 0.0)
            figures = {"reach": reached, "distance": distance, "departure": reached * distance}
            rows.append({"agent": agent, "observation": seen, "own": own, "solved": solved, **figures})
    shown = sorted(rows, key=lambda row: (-row["departure"], *_lateness(row)))[:_CARDS]
    cards = [row | _actions(row["own"], row["solved"]) for row in shown]
    return {"rows": cards, "total": len(rows), "solved": any(row["solved"] for row in rows)}


def _lateness(row: Mapping[str, Any]) -> tuple[int, int, str, str]:
    """Early situations have the shortest observations and the most actions."""
    return len(row["observation"]) // 20, -len(row["own"]), row["agent"], row["observation"]


def _actions(own: Mapping[str, float], solved: Mapping[str, float]) -> dict[str, Any]:
    """Those that either strategy makes most, in the game's order."""
    likeliest = set(sorted(own, key=lambda action: -max(own[action], solved.get(action, 0)))[:_ACTIONS])
    actions = [(action, chance, solved.get(action, 0)) for action, chance in own.items() if action in likeliest]
    return {"actions": actions, "more": len(own) - len(actions)}


def _against_equilibrium(game: Game, learnt: Strategy) -> tuple[Strategy, Reach]:
    """An equilibrium, and the reach of each learnt situation against it.

    Both are empty where CFR cannot solve the game, or has no guarantee of finding an equilibrium.
    """
    if len(game.agents) != 2 or scoring_of(game) not in ("win-loss", "margin"):
        return {}, {}
    try:
        solver = load_policy("cfr", game)
    except SparringError:
        return {}, {}
    graph = GameGraph(game)
    profile = graph.profile(dict.fromkeys(game.agents, solver))
    reach: dict[tuple[str, str], float] = {}
    for agent in learnt.keys() & graph.agents:
        reach |= _reach(graph, profile, agent, learnt[agent])
    return graph.strategy(profile), reach


def _reach(graph: GameGraph, equilibrium: Floats, agent: str, own: Mapping[str, Mapping[str, float]]) -> Reach:
    """Against the equilibrium, and not in self-play, where an agent that never bets would hide how it meets a bet."""
    profile = equilibrium.copy()
    mine = [(index, view) for index, (name, view) in enumerate(graph.situations) if name == agent]
    for index, view in mine:
        for choice, action in enumerate(view.actions or (), graph.first_choice[index]):
            profile[choice] = own.get(view.observation, {}).get(action, profile[choice])
    situation = graph.situation_of_state(graph.agents.index(agent))
    acts = situation >= 0
    by_state = reach_of(graph, graph.edge_probabilities(profile))
    by_situation = sum_by(situation[acts], by_state[acts], len(graph.situations))
    reach: dict[tuple[str, str], float] = defaultdict(float)
    for index, view in mine:
        reach[agent, view.observation] += by_situation[index]
    return reach
