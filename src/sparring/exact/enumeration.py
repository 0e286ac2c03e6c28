"""Enumerates a whole game into arrays. States with equal keys are merged, so it is a graph and not always a tree."""

from bisect import bisect
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from sparring.core.errors import CRASH, SparringError, cause_of
from sparring.core.user_code import is_ours
from sparring.games import EnumerableGame, EnumerableState, Game, Outcome, View
from sparring.games.base import GameInfo, brief, contrast, is_finite, located, name_of
from sparring.games.hooks import BrokenContract
from sparring.tables.table import Floats, Ints

TOLERANCE = 1e-6  # of probabilities and rewards, which may have been through float32
MAX_STATES = 1_000_000
ROOT, END = 0, 1  # the states before the start and after the last action
NO_CHOICE = 0  # stands for the action of an agent that is not to act; its probability is 1

_STATES_PER_STEP = 100  # of the limit, for each step that an episode may last
_METHODS = ("to_act", "view", "successors", "key", "information_key")
_Successor = tuple[float, EnumerableState, Outcome]
_Edge = tuple[int, int, float, list[int], list[float]]  # its parent, child, chance, choices and rewards


class Situation(NamedTuple):
    """An information state."""

    agent: str
    view: View


class NotEnumerable(SparringError):
    """The game is too large, or does not say what can happen in it."""


class BrokenGame(BrokenContract):
    """The game says what can happen in it, and that is not true. No figure may be computed from it."""


def _checked_starts(game: EnumerableGame, listed: Iterable[Any]) -> Iterator[tuple[float, EnumerableState]]:
    for chance, state in _distribution(game, "starts", listed, "(probability, state)"):
        if missing := [name for name in _METHODS if not hasattr(state, name)]:
            raise BrokenGame(
                f"{located(game, 'starts')} gave a {type(state).__name__}, which has no method `{missing[0]}`.",
                f"A state that can be enumerated has {', '.join(_METHODS)}.",
            )
        yield chance, state


def successors_of(state: EnumerableState, actions: Mapping[str, str], agents: Sequence[str]) -> Iterator[_Successor]:
    form = "(probability, state, outcome)"
    for chance, after, outcome in _distribution(state, "successors", state.successors(dict(actions)), form):
        if not isinstance(outcome, Outcome):
            slip = f"{located(state, 'successors')} gave {brief(outcome)} as an outcome."
            raise BrokenGame(slip, f"Give each as {form}, in that order.")
        for agent, reward in outcome.rewards.items():
            if agent not in agents or not is_finite(reward):
                slip = f"{located(state, 'successors')} paid {agent!r} {brief(reward)}."
                raise BrokenGame(slip, f"Pay finite numbers, to {', '.join(agents)}.")
        yield chance, after, outcome


def has_ended(state: EnumerableState, outcome: Outcome) -> bool:
    return outcome.terminated or outcome.truncated or not state.to_act()


def _distribution(owner: object, method: str, ways: Iterable[Any], form: str) -> Iterator[Any]:
    """One at a time, since the limit on states must be able to end a list that is too long to hold."""
    total, size = 0.0, form.count(",") + 1
    for way in ways:
        if not (isinstance(way, tuple | list) and len(way) == size and is_finite(way[0]) and way[0] >= 0):
            parts = way if isinstance(way, tuple | list) else [way]
            shown = ", ".join(f"{float(x):.4g}" if isinstance(x, Real) else f"a {type(x).__name__}" for x in parts)
            raise BrokenGame(
                f"{located(owner, method)} gave ({shown}).",
                f"Give each as {form}, in that order, with a probability from 0 to 1.",
            )
        total += float(way[0])
        yield way
    if abs(total - 1) > TOLERANCE:
        raise BrokenGame(
            f"The probabilities from {located(owner, method)} sum to {total:.7g}, not 1.",
            "List every chance outcome, each with its own probability.",
        )


@contextmanager
def crashes_blamed_on(game: str) -> Iterator[None]:
    try:
        yield
    except SparringError:
        raise
    except CRASH as error:
        raise BrokenGame(f"Enumerating {game} raised {cause_of(error)}.", "Mend that.") from error


class Enumeration:
    """Every way that a game says it can go. Use `GameGraph`, which also verifies what the game says.

    A *choice* is one action in one information state, and a *profile* is each choice's probability. Where an agent is
    an int, it is an index into `agents`.

    Attributes:
        parent, child, chance: [edges] One edge for each state, joint action and chance outcome.
        choice, reward: [edges, agents]
        levels: The edges by the depth of their parent, so that an edge comes after all that lead to it.
        first_choice: For each information state, the index of its first choice; the others follow.
        number_of: Each state's number, by its key.
        situation_of: Each information state's number, by its agent and information key.
        trusted: The game and its states are Sparring's own, which our tests verify.
        has_metrics, truncates: Whether any outcome has metrics, or is a truncation. The edges hold neither.
    """

    def __init__(self, game: Game, max_states: int, raised_by: str) -> None:
        self.name, self.agents = name_of(game), tuple(game.agents)
        self._max_states, self._raised_by = max_states, raised_by
        self._max_steps = max(max_states, MAX_STATES) // _STATES_PER_STEP
        info = GameInfo(game)
        if not (isinstance(game, EnumerableGame) and info.starts):
            raise NotEnumerable(f"{self.name} cannot be enumerated: it has no `starts()`.")
        if info.score_group:
            raise NotEnumerable(f"{self.name} cannot be enumerated: its rewards depend on a group's other episodes.")
        # The estimate is rough, and counts histories where we count merged states, so it must be far over.
        size = info.estimate_size() if info.estimate_size else 0
        if size > 10 * max(max_states, MAX_STATES):
            raise self._too_large(f"about {size:.0e} histories")
        self.situations: list[Situation] = []
        self.first_choice: list[int] = []
        self.choices = 1
        self.situation_of: dict[tuple[str, Hashable], int] = {}
        self.number_of: dict[Hashable, int] = {}
        self._unvisited: list[tuple[Hashable, EnumerableState, int]] = []
        self.trusted, self.has_metrics, self.truncates = is_ours(game), False, False
        with crashes_blamed_on(self.name):
            self._enumerate(game)

    def edge_probabilities(self, profile: Floats, without: int | None = None) -> Floats:
        """[edges]: the probability of each from its parent, perhaps `without` that of one agent's own action."""
        choice = self.choice if without is None else np.delete(self.choice, without, axis=1)
        return self.chance * profile[choice].prod(axis=1)

    def situation_of_choice(self) -> Ints:
        """[choices]: the information state of each; -1 for NO_CHOICE."""
        return np.searchsorted(self.first_choice, np.arange(self.choices), side="right") - 1

    def agent_of_choice(self) -> Ints:
        """[choices]: the agent whose choice each is; -1 for NO_CHOICE."""
        agents = np.array([*(self.agents.index(agent) for agent, _ in self.situations), -1])
        return agents[self.situation_of_choice()]

    def uniform(self) -> Floats:
        """The profile in which all legal actions are equally likely."""
        sizes = np.diff([NO_CHOICE, *self.first_choice, self.choices])
        return np.repeat(1 / sizes, sizes)

    def situation_of_state(self, agent: int) -> Ints:
        """[states]: that agent's information state in each; -1 where it is not to act."""
        situation = np.full(self.states, -1)
        situation[self.parent] = self.situation_of_choice()[self.choice[:, agent]]
        return situation

    def situations_at(self, state: int) -> dict[str, int]:
        """The information state of each agent that is to act."""
        choices = zip(self.agents, self.choice[self.edges_of(state).start].tolist(), strict=True)
        return {agent: bisect(self.first_choice, choice) - 1 for agent, choice in choices if choice != NO_CHOICE}

    def edges_of(self, state: int) -> range:
        return range(self._first_edge[state], self._first_edge[state] + self._edge_count[state])

    def _enumerate(self, game: EnumerableGame) -> None:
        nobody = [NO_CHOICE] * len(self.agents)
        edges = [
            (ROOT, self._number(state, 0) if state.to_act() else END, float(chance), nobody, [0.0] * len(nobody))
            for chance, state in _checked_starts(game, _starts(game))
        ]
        while self._unvisited:
            edges += self._edges_from(*self._unvisited.pop())
        self.parent, self.child, self.chance, self.choice, self.reward = map(np.array, zip(*edges, strict=True))
        self.states = len(self.number_of) + 2
        self._edge_count, self._first_edge = np.bincount(self.parent, minlength=self.states), np.zeros(self.states, int)
        parents, first = np.unique(self.parent, return_index=True)
        self._first_edge[parents] = first
        depth = self._depths()[self.parent]
        self.levels = np.split(np.argsort(depth, kind="stable"), np.cumsum(np.bincount(depth))[:-1])

    def _number(self, state: EnumerableState, step: int) -> int:
        key = state.key()
        if key not in self.number_of:
            if len(self.number_of) == self._max_states:
                raise self._too_large(f"more than {self._max_states:,} states")
            if step == self._max_steps:  # the search is depth first, so an endless game soon comes here
                raise NotEnumerable(
                    f"{self.name} is too long to enumerate: an episode goes on past the limit of {step:,} steps. "
                    f"If it does end, raise {self._raised_by} to {_STATES_PER_STEP} times its length."
                )
            self.number_of[key] = len(self.number_of) + 2
            self._unvisited.append((key, state, step))
        return self.number_of[key]

    def _edges_from(self, key: Hashable, state: EnumerableState, step: int) -> Iterator[_Edge]:
        self._require_unchanged(state, key)
        self.trusted = self.trusted and is_ours(state)
        number, acting = self.number_of[key], state.to_act()
        for joint in product(*(self._choices_of(state, agent) for agent in acting)):
            chosen = dict(zip(acting, joint, strict=True))
            choices = [chosen[agent][0] if agent in chosen else NO_CHOICE for agent in self.agents]
            actions = {agent: action for agent, (_, action) in chosen.items()}
            for chance, after, outcome in successors_of(state, actions, self.agents):
                self.has_metrics |= bool(outcome.metrics)
                self.truncates |= bool(outcome.truncated and not outcome.terminated)
                child = END if has_ended(after, outcome) else self._number(after, step + 1)
                yield number, child, float(chance), choices, [float(outcome.rewards.get(a, 0)) for a in self.agents]
            self._require_unchanged(state, key)

    def _require_unchanged(self, state: EnumerableState, key: Hashable) -> None:
        if not self.trusted and state.key() != key:
            raise BrokenGame(
                f"{located(state, 'successors')} changed a state: its key was {brief(key)}, and then "
                f"{brief(state.key())}.",
                "Take each action on a copy that shares nothing that can change, as copy.deepcopy makes one.",
            )

    def _choices_of(self, state: EnumerableState, agent: str) -> Iterator[tuple[int, str]]:
        index = self.situation_of.setdefault((agent, state.information_key(agent)), len(self.situations))
        if index == len(self.situations):
            view = state.view(agent)
            if not view.actions:
                raise NotEnumerable(f"{self.name} cannot be enumerated: its actions are free text.")
            if not self.trusted and len(set(view.actions)) < len(view.actions):
                slip = f"{located(state, 'view')} lists the actions {brief(view.actions)}."
                raise BrokenGame(slip, "List each once.")
            self.situations.append(Situation(agent, view))
            self.first_choice.append(self.choices)
            self.choices += len(view.actions)
        elif not self.trusted and (difference := contrast(agent, self.situations[index].view, state.view(agent))):
            raise BrokenGame(
                f"Two states have the same {located(state, 'information_key')}, {brief(state.information_key(agent))}, "
                f"but different views: {difference}.",
                "Put into information_key() all that the agent's views have shown it.",
            )
        return enumerate(self.situations[index].view.actions or (), self.first_choice[index])

    def _depths(self) -> Ints:
        """The longest way to each state."""
        links = sparse.csr_array((np.ones(len(self.parent)), (self.parent, self.child)), (self.states, self.states))
        if links.diagonal().any() or connected_components(links, connection="strong")[0] < self.states:
            raise NotEnumerable(f"{self.name} can return to an earlier state. Put the turn number into its `key()`.")
        depth = np.zeros(self.states, np.int64)
        while True:
            before = depth.copy()
            np.maximum.at(depth, self.child, before[self.parent] + 1)
            if (depth == before).all():
                return depth

    def _too_large(self, size: str) -> NotEnumerable:
        return NotEnumerable(
            f"{self.name} is too large to enumerate: it has {size}, and the limit is {self._max_states:,} states. "
            f"Raise it with {self._raised_by}, or measure by sampling with `play`."
        )


def _starts(game: EnumerableGame) -> Iterator[tuple[float, EnumerableState]]:
    try:
        yield from game.starts()
    except SparringError as refusal:  # as from an OpenSpiel game that does not list its chance outcomes
        raise NotEnumerable(str(refusal)) from refusal
