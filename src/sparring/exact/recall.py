"""Whether a game's information keys hold what an agent knows: all that it has seen and done, and no more.

Both tests value the game under random probabilities. Quantities that agree there agree under every policy, since
they are polynomials in those probabilities. So a key may forget, or know, whatever could never change a decision.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from sparring.exact.graph import END, ROOT, TOLERANCE, BrokenGame, GameGraph
from sparring.exact.values import exact_gradient, reach_of
from sparring.games import View
from sparring.games.base import brief
from sparring.tables.table import Floats, sum_by

_TOO_RARE = 1e-200  # near the end of the floats, where a ratio is noise
_MOST_VISITS = 20  # to each state, on average, in the search for a leak; only a key that forgets leads to more


def verify_information_keys(graph: GameGraph, *, best_responses: bool) -> None:
    keys = [key for _, key in graph.situation_of]
    if best_responses and (situation := forgetful_situation(graph)) is not None:
        raise BrokenGame(
            f"In {graph.name}, information_key() forgets something that matters: {graph.situations[situation][0]} has "
            f"the key {brief(keys[situation])} after different views or moves of its own, which tell states apart.",
            "Put the agent's earlier views and moves into it.",
        )
    if pair := _leaking_situations(graph):
        agent, view = graph.situations[pair[0]]
        raise BrokenGame(
            f"In {graph.name}, information_key() knows more than {agent} has seen: it is {brief(keys[pair[0]])} or "
            f"{brief(keys[pair[1]])} after the same views and moves, the last view being {brief(view.observation)}.",
            "Leave out what is hidden from the agent, or else show it in the agent's view when it is to move.",
        )


def forgetful_situation(graph: GameGraph) -> int | None:
    """An information state in which the agent could tell more about the true state from its own past, if any.

    Each of its choices is given a random weight. Unless its past matters, that leaves its beliefs as they were.
    """
    profile, random = _random_profile(graph), np.random.default_rng(0)
    weight = graph.chance * profile[graph.choice].prod(axis=1)
    usual = reach_of(graph, weight)
    for seat in range(len(graph.agents)):
        situation = graph.situation_of_state(seat)
        states = np.flatnonzero((situation >= 0) & (usual > _TOO_RARE))
        own = situation[states]
        if len(np.unique(own)) == len(own):
            continue
        factor = np.exp(random.uniform(-0.1, 0.1, graph.choices))
        weighted = reach_of(graph, weight * np.where(situation[graph.parent] >= 0, factor[graph.choice[:, seat]], 1))
        first, second = (reach[states] / sum_by(own, reach[states])[own] for reach in (usual, weighted))
        if (differs := ~np.isclose(first, second, rtol=TOLERANCE, atol=0)).any():
            return int(own[differs][0])
    return None


def _leaking_situations(graph: GameGraph) -> tuple[int, int] | None:
    """Two information states that follow the same views and actions of their agent, and call for different play."""
    profile = _random_profile(graph)
    advantage = exact_gradient(graph, profile).advantage
    reach = reach_of(graph, graph.chance * profile[graph.choice].prod(axis=1))
    bounds, least = [*graph.first_choice, graph.choices], TOLERANCE * np.abs(graph.reward).max()
    for seat in range(len(graph.agents)):
        situation = graph.situation_of_state(seat)
        for states in _knowledge_sets(graph, seat):
            for pair in pairwise(sorted({int(situation[state]) for state in states if reach[state] > _TOO_RARE})):
                one, other = (advantage[bounds[index] : bounds[index + 1]] for index in pair)
                if np.abs(one - other).max() > least:
                    return pair
    return None


def _knowledge_sets(graph: GameGraph, seat: int) -> Iterator[frozenset[int]]:
    """For each sequence of a seat's views and actions, the states in which it may then be deciding."""
    situation, choice, child = (
        x.tolist() for x in (graph.situation_of_state(seat), graph.choice[:, seat], graph.child)
    )

    def next_decisions(states: Iterable[int]) -> Iterable[list[int]]:
        by_view: dict[View, list[int]] = defaultdict(list)
        waiting = list(met := set(states) - {END})
        while waiting:
            if situation[state := waiting.pop()] >= 0:
                by_view[graph.situations[situation[state]][1]].append(state)
            else:
                new = {child[edge] for edge in graph.edges_of(state)} - met - {END}
                met |= new
                waiting += new
        return by_view.values()

    seen: set[frozenset[int]] = set()
    unvisited, visits = [frozenset(states) for states in next_decisions([ROOT])], 0
    while unvisited and visits < _MOST_VISITS * graph.states:
        if (states := unvisited.pop()) in seen:
            continue
        seen.add(states)
        visits += len(states)
        yield states
        by_move = defaultdict(list)
        for state in states:
            for edge in graph.edges_of(state):
                by_move[choice[edge] - graph.first_choice[situation[state]]].append(child[edge])
        unvisited += [frozenset(alike) for children in by_move.values() for alike in next_decisions(children)]


def _random_profile(graph: GameGraph) -> Floats:
    """[choices]: of a policy that reads only its view, as every policy that can be judged does."""
    random, rows = np.random.default_rng(1), {}
    for agent, view in dict.fromkeys(graph.situations):
        odds = random.uniform(0.5, 1.5, len(view.actions or ()))
        rows[agent, view] = odds / odds.sum()
    return np.concatenate([[1.0], *(rows[situation] for situation in graph.situations)])
