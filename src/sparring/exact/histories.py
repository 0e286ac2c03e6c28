"""Unfolds a game's graph into all of its histories, for what depends on a whole episode and not only on its state."""

from typing import NamedTuple

import numpy as np

from sparring.exact.enumeration import END, NO_CHOICE, ROOT, Enumeration
from sparring.tables.table import Floats, Ints

_COUNTLESS = 1e100  # a long game's count would overflow


class Histories(NamedTuple):
    """Every way that an episode can go, with one entry for each decision in each.

    Attributes:
        history: Which one the decision is in.
        reward_to_go: What its agent earns from there on.
        probability: That of its whole history.
    """

    history: Ints
    agent: Ints
    choice: Ints
    reward_to_go: Floats
    probability: Floats


def count_decisions(graph: Enumeration) -> float:
    """The most entries that `unfold` can give, found without unfolding."""
    histories, decisions = np.zeros(graph.states), np.zeros(graph.states)  # from each state on
    histories[END] = 1
    acting = (graph.choice != NO_CHOICE).sum(axis=1)
    for edges in reversed(graph.levels):
        parent, child = graph.parent[edges], graph.child[edges]
        np.add.at(decisions, parent, (decisions[child] + acting[edges] * histories[child]).clip(max=_COUNTLESS))
        np.add.at(histories, parent, histories[child].clip(max=_COUNTLESS))
    return float(decisions[ROOT])


def unfold(graph: Enumeration, profile: Floats) -> Histories:
    """Those that this profile can play."""
    weight = graph.edge_probabilities(profile)
    possible = np.flatnonzero(weight > 0)
    possible = possible[np.argsort(graph.parent[possible], kind="stable")]
    ways = np.bincount(graph.parent[possible], minlength=graph.states)
    first = np.cumsum(ways) - ways

    # Forwards, the tree: for each depth its edges, and for each of those the edge before it and its reach.
    tree, state, reach = [], np.array([ROOT]), np.ones(1)
    while (counts := ways[state]).any():
        before = np.repeat(np.arange(len(state)), counts)
        edge = possible[first[state][before] + np.arange(len(before)) - (np.cumsum(counts) - counts)[before]]
        state, reach = graph.child[edge], reach[before] * weight[edge]
        tree.append((edge, before, reach))

    # Backwards, each history joins at the depth where it ends, and adds up its rewards on the way to the root.
    place, probability, to_go = np.zeros(0, int), np.zeros(0), np.zeros((0, len(graph.agents)))
    decisions = []
    for edge, before, reach in reversed(tree):
        ending = np.flatnonzero(graph.child[edge] == END)
        place, probability = np.append(place, ending), np.append(probability, reach[ending])
        to_go = np.pad(to_go, ((0, len(ending)), (0, 0))) + graph.reward[edge[place]]
        choice = graph.choice[edge[place]]
        history, agent = np.nonzero(choice != NO_CHOICE)
        decisions.append((history, agent, choice[history, agent], to_go[history, agent], probability[history]))
        place = before[place]
    return Histories(*map(np.concatenate, zip(*decisions, strict=True)))
