"""The reach-weighted average of policies."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sparring
from sparring.exact.average import mixture
from sparring.exact.graph import ROOT, GameGraph
from sparring.exact.values import state_values


def random_profile(graph, rng):
    return np.concatenate([[1.0], *(rng.dirichlet([0.3] * len(view.actions)) for _, view in graph.situations)])


@pytest.mark.parametrize("game", ["kuhn", "leduc"])
def test_a_mixture_earns_what_drawing_one_of_its_policies_would(game):
    graph, rng = GameGraph(sparring.load_game(game)), np.random.default_rng(0)
    profiles, weights = [random_profile(graph, rng) for _ in range(3)], rng.dirichlet([1] * 3, 2).T
    first = graph.agent_of_choice() == 0
    expected = sum(
        weights[i, 0] * weights[j, 1] * state_values(graph, np.where(first, profiles[i], profiles[j]))[ROOT]
        for i in range(3)
        for j in range(3)
    )
    assert_allclose(state_values(graph, mixture(graph, profiles, weights))[ROOT], expected, atol=1e-12)


def test_a_policy_has_no_say_where_it_never_gets():
    """One always bets, and the other always passes. Only the second can face a bet after its own pass."""
    graph = GameGraph(sparring.load_game("kuhn"))
    passing, betting = (np.array([1.0, *row * 12]) for row in ([1, 0], [0, 1]))
    strategy = graph.strategy(mixture(graph, [passing, betting], [1, 3]))["player_0"]
    assert strategy["Moves so far: none. Your card: king"] == {"pass": 0.25, "bet": 0.75}
    assert strategy["Moves so far: you pass, opponent bet. Your card: king"] == {"pass": 1, "bet": 0}
