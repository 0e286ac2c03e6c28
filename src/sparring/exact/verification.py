"""Sets a game against its own graph, so that a slip in its code is an error and not a wrong figure."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cache, partial
from itertools import product
from math import isclose
from random import Random
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

from sparring.exact.graph import END, ROOT, TOLERANCE, BrokenGame, GameGraph, has_ended, successors_of
from sparring.games import EnumerableGame, EnumerableState, Outcome
from sparring.games.base import brief, contrast, located

_BUDGET = 20_000  # of actions, for each test that cannot afford to try them all
_EPISODES = 1000
_ROUNDS, _SUSPICIOUS = 20, 0.1  # of so many episodes each, which go on only while a count is that unlikely
_FALSE_ALARM = 1e-10  # for each count of how luck went
_FULLER_KEY = "Put into key() all that decides what happens later, and what each agent knows."
_SAME_RULES = "Let both follow the same rules, and build key() only from values that both set."


class Way(NamedTuple):
    """Where an action led: the number of the state, or None for one that the graph lacks, and what each agent got."""

    child: int | None
    rewards: Sequence[float]

    def equals(self, other: "Way") -> bool:
        return self.child == other.child and all(map(_close, self.rewards, other.rewards))


def verify_merges(game: EnumerableGame, graph: GameGraph) -> None:
    """Enumerate again, and go on past the states whose key was met before: each must be like the first with that key.

    A small game is followed through every history. In a larger one, every such state is looked at, and a sample of
    them is followed along one random line to the end.
    """
    random, whole = Random(0), _histories(graph) <= _BUDGET
    share = _BUDGET / (len(graph.parent) * len(graph.levels))
    unvisited, met, steps_tried = [(state, False) for _, state in game.starts()], set[int](), 0
    while unvisited:
        state, followed = unvisited.pop()
        if not state.to_act():
            continue
        number = _number_of(graph, state)
        new = number not in met
        met.add(number)
        if not (new or whole or followed or random.random() < share):
            continue
        children = []
        for actions, edges in _moves_at(graph, number):
            ways = list(successors_of(state, actions, graph.agents))
            _compare_futures(graph, state, actions, ways, edges)
            children += [after for _, after, outcome in ways if not has_ended(after, outcome)]
            if len(ways) == 1 and steps_tried < _BUDGET:
                steps_tried += 1
                _try_step(graph, state, actions, edges)
        if new or whole:
            unvisited += [(child, False) for child in children]
        elif children:
            unvisited.append((random.choice(children), True))


def verify_play(game: EnumerableGame, graph: GameGraph) -> None:
    """Play at random with `start` and `step`. All that happens must be in the graph, and about as often as it says."""
    random, rng = Random(0), _Luck()
    for _ in range(_ROUNDS):
        _play_round(game, graph, random, rng)
        if rng.verify() > _SUSPICIOUS:
            return


def _play_round(game: EnumerableGame, graph: GameGraph, random: Random, rng: "_Luck") -> None:
    steps = 0
    starts, moves_at = graph.edges_of(ROOT), cache(partial(_moves_at, graph))
    for _ in range(_EPISODES):
        state: EnumerableState = game.start(random.getrandbits(63))  # type: ignore[assignment]
        try:
            way = _way(graph, state, Outcome())
            if not (taken := _edges_like(graph, starts, way)):
                raise BrokenGame(
                    f"{located(game, 'start')} gave a state with the key {brief(state.key())}, which "
                    f"{located(game, 'starts')} does not list.",
                    _SAME_RULES,
                )
            rng.count(graph, starts, taken, f"{located(game, 'starts')} gives a state", "start()")
            while way.child != END and steps < _BUDGET:
                actions, edges = random.choice(moves_at(_number_of(graph, state)))
                key = state.key()
                way = _way(graph, state, state.step(dict(actions)))
                taken = _require_listed(graph, state, key, actions, edges, way)
                if len(edges) > 1:
                    rng.count(graph, edges, taken, f"{located(state, 'successors')} gives an outcome", "step()")
                steps += 1
        finally:
            if hasattr(state, "close"):
                state.close()
        if steps == _BUDGET:
            break


class _Luck:
    """How often each outcome of a draw came up. Draws with the same probabilities are counted together."""

    def __init__(self) -> None:
        self._counts: dict[tuple[str, str, tuple[float, ...]], Counter[int]] = defaultdict(Counter)

    def count(self, graph: GameGraph, edges: range, taken: Sequence[int], claim: str, method: str) -> None:
        """Where several edges are alike, play cannot tell which it took, so one is drawn by their probabilities."""
        chances = tuple(graph.chance[edges.start : edges.stop].tolist())
        counts = self._counts[claim, method, chances]
        [edge] = Random(counts.total()).choices(taken, graph.chance[taken].tolist()) if len(taken) > 1 else taken
        counts[edge - edges.start] += 1

    def verify(self) -> float:
        """Returns how likely a true game is to show a count as odd as the oddest."""
        oddest = 1.0
        for (claim, method, chances), counts in self._counts.items():
            draws, seen = counts.total(), np.array([counts[place] for place in range(len(chances))])
            chance = np.clip(chances, 0, 1)
            tail = np.minimum(bdtr(seen, draws, chance), bdtr(draws - seen, draws, 1 - chance))
            if tail[worst := tail.argmin()] < _FALSE_ALARM:
                raise BrokenGame(
                    f"{claim} the probability {chance[worst]:.3g}, but with {method} it came up {seen[worst]:,} times "
                    f"in {draws:,}.",
                    "Give both the same probabilities.",
                )
            oddest = min(oddest, tail[worst] * len(chances))
        return oddest * max(len(self._counts), 1)


def _number_of(graph: GameGraph, state: EnumerableState) -> int:
    """Its number in the graph, once it is known to look like the first state that had its key."""
    key, about = state.key(), lambda: f"Two states have the same {located(state, 'key')}, {brief(state.key())},"
    if (number := graph.number_of.get(key)) is None:
        raise BrokenGame(
            f"{located(state, 'key')} gave {brief(key)}, which it never did when the game was first enumerated.",
            "Build it from values such as numbers, strings and tuples, and draw no luck in starts() or successors().",
        )
    known = graph.situations_at(number)
    if set(movers := state.to_act()) != known.keys():
        raise BrokenGame(f"{about()} but {list(known)} move in one and {list(movers)} in the other.", _FULLER_KEY)
    for agent, situation in known.items():
        if difference := contrast(agent, graph.situations[situation][1], state.view(agent)):
            raise BrokenGame(f"{about()} but different views: {difference}.", _FULLER_KEY)
        if graph.situation_of.get((agent, state.information_key(agent))) != situation:
            raise BrokenGame(f"{about()} but not the same information_key({agent!r}).", _FULLER_KEY)
    return number


def _moves_at(graph: GameGraph, number: int) -> list[tuple[dict[str, str], range]]:
    """Each joint move, with its edges, in the order in which they were enumerated."""
    known, edges = graph.situations_at(number), graph.edges_of(number)
    by_choices = defaultdict(list)
    for edge, choices in zip(edges, graph.choice[edges.start : edges.stop].tolist(), strict=True):
        by_choices[tuple(filter(None, choices))].append(edge)
    menus = [enumerate(graph.situations[at][1].actions or (), graph.first_choice[at]) for at in known.values()]
    found = []
    for joint in product(*menus):
        choices, actions = zip(*joint, strict=True)
        found.append(
            (dict(zip(known, actions, strict=True)), range(by_choices[choices][0], by_choices[choices][-1] + 1))
        )
    return found


def _compare_futures(
    graph: GameGraph,
    state: EnumerableState,
    actions: Mapping[str, str],
    ways: Iterable[tuple[float, EnumerableState, Outcome]],
    edges: range,
) -> None:
    first = _expectation((graph.chance[edge], _listed(graph, edge)) for edge in edges)
    second = _expectation((chance, _way(graph, after, outcome)) for chance, after, outcome in ways)
    if not all(_close(first.get(part, 0.0), second.get(part, 0.0)) for part in first.keys() | second.keys()):
        raise BrokenGame(
            f"Two states have the same {located(state, 'key')}, {brief(state.key())}, but different futures: "
            f"successors({brief(actions)}) gives them other states, probabilities or rewards.",
            f"{_FULLER_KEY} Draw no luck in successors().",
        )


def _expectation(ways: Iterable[tuple[float, Way]]) -> dict[tuple[str, int | None], float]:
    """All that a value depends on: the probability of each next state, and each seat's mean reward."""
    parts: dict[tuple[str, int | None], float] = defaultdict(float)
    for chance, way in ways:
        parts["state", way.child] += chance
        for seat, reward in enumerate(way.rewards):
            parts["reward", seat] += chance * reward
    return parts


def _try_step(graph: GameGraph, state: EnumerableState, actions: Mapping[str, str], edges: range) -> None:
    """Reaches the actions without luck that random play would miss."""
    way = None
    with suppress(Exception):  # a state from `starts` need not be fit to copy or to play, as it has no seed
        way = _way(graph, copy := deepcopy(state), copy.step(dict(actions)))
    if way:
        _require_listed(graph, copy, state.key(), actions, edges, way)


def _require_listed(
    graph: GameGraph, after: EnumerableState, key: object, actions: Mapping[str, str], edges: range, way: Way
) -> list[int]:
    """The edges that a step can have taken."""
    if taken := _edges_like(graph, edges, way):
        return taken
    led = "ended the episode" if way.child == END else f"led to the key {brief(after.key())}"
    slip = f"From the key {brief(key)}, {located(after, 'step')} with {brief(actions)} {led}"
    if same_state := [edge for edge in edges if graph.child[edge] == way.child and graph.chance[edge] > 0]:
        paid, listed = (dict(zip(graph.agents, x.rewards, strict=True)) for x in (way, _listed(graph, same_state[0])))
        slip += f" and paid {paid}, but {located(after, 'successors')} pays {listed}."
    else:
        slip += f", which {located(after, 'successors')} does not list."
    raise BrokenGame(slip, _SAME_RULES)


def _edges_like(graph: GameGraph, edges: range, way: Way) -> list[int]:
    same_state = edges.start + np.flatnonzero(graph.child[edges.start : edges.stop] == way.child)
    return [edge for edge in same_state.tolist() if graph.chance[edge] > 0 and way.equals(_listed(graph, edge))]


def _way(graph: GameGraph, after: EnumerableState, outcome: Outcome) -> Way:
    child = END if has_ended(after, outcome) else graph.number_of.get(after.key())
    return Way(child, [float(outcome.rewards.get(agent, 0)) for agent in graph.agents])


def _listed(graph: GameGraph, edge: int) -> Way:
    return Way(int(graph.child[edge]), graph.reward[edge].tolist())


def _histories(graph: GameGraph) -> float:
    """How many edges the game would have if no states were merged, or at least more than the budget."""
    ways = np.zeros(graph.states)
    ways[ROOT] = 1
    for edges in graph.levels:
        np.add.at(ways, graph.child[edges], np.minimum(ways[graph.parent[edges]], _BUDGET))
    return float(ways[graph.parent].sum())


def _close(one: float, other: float) -> bool:
    return isclose(one, other, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
