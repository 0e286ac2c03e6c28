"""Verifies a game against its own enumeration, so that a bug in its code is an error and not a wrong figure."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cache, partial
from itertools import pairwise, product
from math import isclose
from random import Random
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

from sparring.exact.enumeration import END, ROOT, TOLERANCE, BrokenGame, Enumeration, has_ended, successors_of
from sparring.exact.values import exact_gradient, reach_of
from sparring.games import EnumerableGame, EnumerableState, Outcome, View
from sparring.games.base import brief, close_state, contrast, located
from sparring.tables.table import Floats, sum_by

_BUDGET = 20_000  # of actions, for each test that cannot afford to try them all
_EPISODES = 1000
_ROUNDS, _SUSPICIOUS = 20, 0.1  # of so many episodes each, which go on only while a count is that unlikely
_FALSE_ALARM = 1e-10  # for each count of chance outcomes
_TOO_RARE = 1e-200  # near the end of the floats, where a ratio is noise
_MOST_VISITS = 20  # to each state, on average, in the search for a leak; only a key that forgets leads to more
_FULLER_KEY = "Put into key() all that decides what happens later, and what each agent knows."
_SAME_RULES = "Let both follow the same rules, and build key() only from values that both set."


class Transition(NamedTuple):
    """Where an action led: the number of the state, or None for one that the graph lacks, and what each agent got."""

    child: int | None
    rewards: Sequence[float]

    def equals(self, other: "Transition") -> bool:
        return self.child == other.child and all(map(_close, self.rewards, other.rewards))


def verify_merges(game: EnumerableGame, graph: Enumeration) -> None:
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
        for actions, edges in _joint_actions(graph, number):
            successors = list(successors_of(state, actions, graph.agents))
            future = [(chance, _transition(graph, after, outcome)) for chance, after, outcome in successors]
            if not _same_future(future, [(graph.chance[edge], _listed(graph, edge)) for edge in edges]):
                raise BrokenGame(
                    f"{_same_key(state)} but different futures: successors({brief(actions)}) gives them other states, "
                    "probabilities or rewards.",
                    f"{_FULLER_KEY} Draw no random numbers in successors().",
                )
            children += [after for _, after, outcome in successors if not has_ended(after, outcome)]
            if len(successors) == 1 and steps_tried < _BUDGET:
                steps_tried += 1
                _try_step(graph, state, actions, edges)
        if new or whole:
            unvisited += [(child, False) for child in children]
        elif children:
            unvisited.append((random.choice(children), True))


def verify_play(game: EnumerableGame, graph: Enumeration) -> None:
    """Play at random with `start` and `step`. All that happens must be in the graph, and about as often as it says."""
    random, counts = Random(0), _ChanceCounts()
    for _ in range(_ROUNDS):
        _play_round(game, graph, random, counts)
        if counts.verify() > _SUSPICIOUS:
            return


def _play_round(game: EnumerableGame, graph: Enumeration, random: Random, counts: "_ChanceCounts") -> None:
    steps = 0
    starts, joint_actions = graph.edges_of(ROOT), cache(partial(_joint_actions, graph))
    for _ in range(_EPISODES):
        state: EnumerableState = game.start(random.getrandbits(63))  # type: ignore[assignment]
        try:
            step = _transition(graph, state, Outcome())
            if not (taken := _edges_like(graph, starts, step)):
                raise BrokenGame(
                    f"{located(game, 'start')} gave a state with the key {brief(state.key())}, which "
                    f"{located(game, 'starts')} does not list.",
                    _SAME_RULES,
                )
            counts.count(graph, starts, taken, f"{located(game, 'starts')} gives a state", "start()")
            while step.child != END and steps < _BUDGET:
                actions, edges = random.choice(joint_actions(_number_of(graph, state)))
                key = state.key()
                step = _transition(graph, state, state.step(dict(actions)))
                taken = _require_listed(graph, state, key, actions, edges, step)
                if len(edges) > 1:
                    counts.count(graph, edges, taken, f"{located(state, 'successors')} gives an outcome", "step()")
                steps += 1
        finally:
            close_state(state)
        if steps == _BUDGET:
            break


class _ChanceCounts:
    """How often each outcome of a draw came up. Draws with the same probabilities are counted together."""

    def __init__(self) -> None:
        self._counts: dict[tuple[str, str, tuple[float, ...]], Counter[int]] = defaultdict(Counter)

    def count(self, graph: Enumeration, edges: range, taken: Sequence[int], claim: str, method: str) -> None:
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
            worst = tail.argmin()
            if tail[worst] < _FALSE_ALARM:
                raise BrokenGame(
                    f"{claim} the probability {chance[worst]:.3g}, but with {method} it came up {seen[worst]:,} times "
                    f"in {draws:,}.",
                    "Give both the same probabilities.",
                )
            oddest = min(oddest, tail[worst] * len(chances))
        return oddest * max(len(self._counts), 1)


def _number_of(graph: Enumeration, state: EnumerableState) -> int:
    """Its number in the graph, once it is known to look like the first state that had its key."""
    key = state.key()
    number = graph.number_of.get(key)
    if number is None:
        raise BrokenGame(
            f"{located(state, 'key')} gave {brief(key)}, which it never did when the game was first enumerated.",
            "Build it from values such as numbers, strings and tuples, and draw no random numbers in starts() or "
            "successors().",
        )
    known, acting = graph.situations_at(number), list(state.to_act())
    if set(acting) != known.keys():
        raise BrokenGame(f"{_same_key(state)} but {list(known)} act in one and {acting} in the other.", _FULLER_KEY)
    for agent, situation in known.items():
        if difference := contrast(agent, graph.situations[situation].view, state.view(agent)):
            raise BrokenGame(f"{_same_key(state)} but different views: {difference}.", _FULLER_KEY)
        if graph.situation_of.get((agent, state.information_key(agent))) != situation:
            raise BrokenGame(f"{_same_key(state)} but not the same information_key({agent!r}).", _FULLER_KEY)
    return number


def _same_key(state: EnumerableState) -> str:
    return f"Two states have the same {located(state, 'key')}, {brief(state.key())},"


def _joint_actions(graph: Enumeration, number: int) -> list[tuple[dict[str, str], range]]:
    """Each joint action, with its edges, in the order in which they were enumerated."""
    known, edges = graph.situations_at(number), graph.edges_of(number)
    by_choices = defaultdict(list)
    for edge, choices in zip(edges, graph.choice[edges.start : edges.stop].tolist(), strict=True):
        by_choices[tuple(filter(None, choices))].append(edge)
    menus = [enumerate(graph.situations[at].view.actions or (), graph.first_choice[at]) for at in known.values()]
    found = []
    for joint in product(*menus):
        choices, actions = zip(*joint, strict=True)
        own = by_choices[choices]
        found.append((dict(zip(known, actions, strict=True)), range(own[0], own[-1] + 1)))
    return found


def _same_future(first: Iterable[tuple[float, Transition]], second: Iterable[tuple[float, Transition]]) -> bool:
    """Whether they agree in all that a value depends on: each next state's probability and each agent's mean reward."""
    one, other = _expectation(first), _expectation(second)
    return all(_close(one[part], other[part]) for part in one.keys() | other.keys())


def _expectation(future: Iterable[tuple[float, Transition]]) -> defaultdict[tuple[str, int | None], float]:
    parts = defaultdict[tuple[str, int | None], float](float)
    for chance, step in future:
        parts["state", step.child] += chance
        for agent, reward in enumerate(step.rewards):
            parts["reward", agent] += chance * reward
    return parts


def _try_step(graph: Enumeration, state: EnumerableState, actions: Mapping[str, str], edges: range) -> None:
    """Reaches the deterministic actions that random play would miss."""
    step = None
    with suppress(Exception):  # a state from `starts` need not be fit to copy or to play, as it has no seed
        copy = deepcopy(state)
        step = _transition(graph, copy, copy.step(dict(actions)))
    if step:
        _require_listed(graph, copy, state.key(), actions, edges, step)


def _require_listed(
    graph: Enumeration, after: EnumerableState, key: object, actions: Mapping[str, str], edges: range, step: Transition
) -> list[int]:
    """The edges that a step can have taken."""
    if taken := _edges_like(graph, edges, step):
        return taken
    led = "ended the episode" if step.child == END else f"led to the key {brief(after.key())}"
    slip = f"From the key {brief(key)}, {located(after, 'step')} with {brief(actions)} {led}"
    if same_state := [edge for edge in edges if graph.child[edge] == step.child and graph.chance[edge] > 0]:
        paid, listed = (dict(zip(graph.agents, x.rewards, strict=True)) for x in (step, _listed(graph, same_state[0])))
        slip += f" and paid {paid}, but {located(after, 'successors')} pays {listed}."
    else:
        slip += f", which {located(after, 'successors')} does not list."
    raise BrokenGame(slip, _SAME_RULES)


def _edges_like(graph: Enumeration, edges: range, step: Transition) -> list[int]:
    same_state = edges.start + np.flatnonzero(graph.child[edges.start : edges.stop] == step.child)
    return [edge for edge in same_state.tolist() if graph.chance[edge] > 0 and step.equals(_listed(graph, edge))]


def _transition(graph: Enumeration, after: EnumerableState, outcome: Outcome) -> Transition:
    child = END if has_ended(after, outcome) else graph.number_of.get(after.key())
    return Transition(child, [float(outcome.rewards.get(agent, 0)) for agent in graph.agents])


def _listed(graph: Enumeration, edge: int) -> Transition:
    return Transition(int(graph.child[edge]), graph.reward[edge].tolist())


def _histories(graph: Enumeration) -> float:
    """How many edges the game would have if no states were merged. It may be infinite."""
    with np.errstate(over="ignore"):
        return float(reach_of(graph, np.ones(len(graph.parent)))[graph.parent].sum())


def _close(one: float, other: float) -> bool:
    return isclose(one, other, rel_tol=TOLERANCE, abs_tol=TOLERANCE)


def verify_information_keys(graph: Enumeration, *, best_responses: bool) -> None:
    """An information key must hold all that an agent has seen and done (perfect recall), and no more.

    Both tests value the game under random probabilities. Quantities that agree there agree under every policy, since
    they are polynomials in those probabilities. So a key may forget, or know, whatever could never change a decision.
    """
    keys = [key for _, key in graph.situation_of]
    if best_responses and (situation := forgetful_situation(graph)) is not None:
        agent = graph.situations[situation].agent
        raise BrokenGame(
            f"In {graph.name}, information_key() forgets something that matters: {agent} has the key "
            f"{brief(keys[situation])} after different views or actions of its own, which tell states apart.",
            "Put the agent's earlier views and actions into it.",
        )
    if pair := _leaking_situations(graph):
        one, other = pair
        agent, view = graph.situations[one]
        raise BrokenGame(
            f"In {graph.name}, information_key() knows more than {agent} has seen: it is {brief(keys[one])} or "
            f"{brief(keys[other])} after the same views and actions, the last view being {brief(view.observation)}.",
            "Leave out what is hidden from the agent, or else show it in the agent's view when it is to act.",
        )


def forgetful_situation(graph: Enumeration) -> int | None:
    """An information state in which the agent could tell more about the true state from its own past, if any.

    Each of its choices is given a random weight. Unless its past matters, that leaves its beliefs as they were.
    """
    profile, random = _random_profile(graph), np.random.default_rng(0)
    weight = graph.edge_probabilities(profile)
    usual = reach_of(graph, weight)
    for agent in range(len(graph.agents)):
        situation = graph.situation_of_state(agent)
        states = np.flatnonzero((situation >= 0) & (usual > _TOO_RARE))
        own = situation[states]
        if len(np.unique(own)) == len(own):
            continue
        factor = np.exp(random.uniform(-0.1, 0.1, graph.choices))
        weighted = reach_of(graph, weight * np.where(situation[graph.parent] >= 0, factor[graph.choice[:, agent]], 1))
        first, second = (reach[states] / sum_by(own, reach[states])[own] for reach in (usual, weighted))
        differs = ~np.isclose(first, second, rtol=TOLERANCE, atol=0)
        if differs.any():
            return int(own[differs][0])
    return None


def _leaking_situations(graph: Enumeration) -> tuple[int, int] | None:
    """Two information states that follow the same views and actions of their agent, and call for different play."""
    profile = _random_profile(graph)
    advantage = exact_gradient(graph, profile).advantage
    reach = reach_of(graph, graph.edge_probabilities(profile))
    bounds, least = [*graph.first_choice, graph.choices], TOLERANCE * np.abs(graph.reward).max()
    for agent in range(len(graph.agents)):
        situation = graph.situation_of_state(agent)
        for states in _knowledge_sets(graph, agent):
            for pair in pairwise(sorted({int(situation[state]) for state in states if reach[state] > _TOO_RARE})):
                one, other = (advantage[bounds[index] : bounds[index + 1]] for index in pair)
                if np.abs(one - other).max() > least:
                    return pair
    return None


def _knowledge_sets(graph: Enumeration, agent: int) -> Iterator[frozenset[int]]:
    """For each sequence of an agent's views and actions, the states in which it may then be deciding."""
    situation = graph.situation_of_state(agent).tolist()
    choice, child = graph.choice[:, agent].tolist(), graph.child.tolist()

    def next_decisions(states: Iterable[int]) -> Iterable[list[int]]:
        by_view: dict[View, list[int]] = defaultdict(list)
        met = set(states) - {END}
        waiting = list(met)
        while waiting:
            state = waiting.pop()
            if situation[state] >= 0:
                by_view[graph.situations[situation[state]].view].append(state)
            else:
                new = {child[edge] for edge in graph.edges_of(state)} - met - {END}
                met |= new
                waiting += new
        return by_view.values()

    seen: set[frozenset[int]] = set()
    unvisited, visits = [frozenset(states) for states in next_decisions([ROOT])], 0
    while unvisited and visits < _MOST_VISITS * graph.states:
        states = unvisited.pop()
        if states in seen:
            continue
        seen.add(states)
        visits += len(states)
        yield states
        by_action = defaultdict(list)
        for state in states:
            for edge in graph.edges_of(state):
                by_action[choice[edge] - graph.first_choice[situation[state]]].append(child[edge])
        unvisited += [frozenset(alike) for children in by_action.values() for alike in next_decisions(children)]


def _random_profile(graph: Enumeration) -> Floats:
    """[choices]: of a policy that reads only its view, as every policy that can be judged does."""
    random, rows = np.random.default_rng(1), {}
    for agent, view in dict.fromkeys(graph.situations):
        odds = random.uniform(0.5, 1.5, len(view.actions or ()))
        rows[agent, view] = odds / odds.sum()
    return np.concatenate([[1.0], *(rows[situation] for situation in graph.situations)])
