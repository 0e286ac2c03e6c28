"""The effective horizon: how far ahead an agent must look, if all that it knows is the value of random play."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparring.exact.graph import MAX_STATES, ROOT, GameGraph, NotEnumerable
from sparring.exact.values import best_response, reach_of, state_values
from sparring.games import load_game
from sparring.tables.table import Floats, sum_by


@dataclass(frozen=True)
class EffectiveHorizon:
    """How hard a game is for a learner that explores at random. A small `depth` with a wide `gap` is easy.

    Q_1 is the value of random play, and Q_k is k - 1 steps of Q-iteration from there (arXiv:2312.08369).

    Attributes:
        depth: The least k for which every greedy policy of Q_k is optimal.
        gap: The least by which a greedy move beats another in Q_k, where greedy play gets. None if all are tied.
    """

    depth: int
    gap: float | None


def effective_horizon(game: Any, *, max_states: int = MAX_STATES) -> EffectiveHorizon:
    """The exact effective horizon, without a discount, of a game of one agent that hides nothing."""
    return horizon_of(GameGraph(load_game(game), max_states))


def horizon_of(graph: GameGraph) -> EffectiveHorizon:
    situation = graph.situation_of_state(0)
    if len(graph.agents) > 1 or not 0 < len(graph.situations) == (situation >= 0).sum():
        raise NotEnumerable(f"{graph.name} has no effective horizon, which is for one agent that sees the whole state.")
    first, choice, uniform = np.array(graph.first_choice), graph.choice[:, 0], graph.uniform()

    def backed_up(values: Floats, reward: Floats = graph.reward[:, 0]) -> Floats:
        return sum_by(choice, graph.chance * (reward + values[graph.child]), graph.choices)

    def by_state(reduce: Callable[..., Floats], q: Floats) -> Floats:
        return np.append(reduce(q, first), 0.0)[situation]

    state = np.zeros(graph.choices, int)
    state[choice] = graph.parent
    best = backed_up(state_values(graph, best_response(graph, uniform, 0))[:, 0])
    optimal = _ties(best, by_state(np.maximum.reduceat, best)[state], np.abs(graph.reward).max())
    values = state_values(graph, uniform)[:, 0]
    size = np.zeros_like(values)
    for _ in graph.levels:  # what random play is paid, whatever the sign: the scale of its rounding errors
        size = by_state(np.add.reduceat, uniform * backed_up(size, np.abs(graph.reward[:, 0])))
    for depth in range(1, len(graph.levels) + 1):
        q = backed_up(values)
        values = by_state(np.maximum.reduceat, q)
        greedy = _ties(q, values[state], size[state] + np.abs(q)) | (state == ROOT)
        met = (reach_of(graph, graph.edge_probabilities(greedy * uniform))[state] > 0) & (state != ROOT)
        if optimal[met & greedy].all():
            gaps = (values[state] - q)[met & ~greedy]
            return EffectiveHorizon(depth, float(gaps.min()) if len(gaps) else None)
    return EffectiveHorizon(len(graph.levels) - 1, None)  # only by rounding, as Q_k is optimal by then


def _ties(q: Floats, top: Floats, scale: Any) -> Any:
    return top - q <= 1e-9 * scale
