"""Checks that a tabular policy fits a game. Playing uniformly where it has no entry would hide a misfit."""

from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from itertools import product
from math import inf
from typing import Any

from sparring.core.errors import SparringError, crashes_explained, listed
from sparring.core.seeding import derive
from sparring.games import Game, View
from sparring.games.base import GameInfo, any_action, close_state, name_of, on_split
from sparring.games.logged import LoggedGame

EVERY_AGENT = "*"  # stands for any agent that has no entry of its own
Entry = tuple[str, str]  # an agent and an observation
Entries = Mapping[Entry, Collection[str]]  # with actions, of which a state must allow one to match, if there are any

_EPISODES, _DECISIONS, _STATES = 1000, 10_000, 200_000  # the most that a search goes through
_COMPARED = 2000  # observations, of which a message names the nearest
_OFTEN = 5  # once random play has met each observation so often for each of its actions, there is taken to be no other
_ESCAPE = "To play it all the same, add (any_game=true) to its name."


def check_written(label: str, entries: Entries, trained_on: Collection[str], game: Game) -> None:
    """Each entry must be for a state that the game has, as far as a search can tell."""
    search = _Search(game, entries, until=len(entries))
    strays = [entry for entry in entries if entry not in search.matched]
    foreign = search.met and not search.matched and name_of(game) not in trained_on
    if strays and (search.complete or foreign):
        origin = f", which was trained on {listed(sorted(trained_on))}," if trained_on else ""
        raise SparringError(
            f"{label}{origin} has entries that match no state of {name_of(game)}: {len(strays):,} of {len(entries):,}. "
            f"{search.explain(strays[0])} {_ESCAPE}"
        )


def check_trained(label: str, entries: Entries, trained_on: Collection[str], game: Game) -> None:
    """Its own game may hold any number of states that it has not met, but the wording must be what it knows.

    Under another name a game is taken if it has all of the table's states, as a larger version of it does.
    """
    name = name_of(game)
    if trained_on and name not in trained_on:
        check_written(label, entries, trained_on, game)
        return
    search = _Search(game, entries, until=min(1, len(entries)))
    other_tasks = trained_on and GameInfo(game).task_count  # of a list, it may well have met none
    if entries and not search.matched and not other_tasks and (search.complete or search.has_fixed_opening):
        raise SparringError(f"{label} knows no state of {name}. {search.explain(next(iter(entries)))} {_ESCAPE}")


class _Search:
    """Looks for a table's entries among a game's states: in random play, which is quick, and then in all of them.

    Attributes:
        met: How often each agent met each observation.
        complete: The game has no others.
        has_fixed_opening: An agent of the table met one in every episode, so training here would have met it too.
    """

    def __init__(self, game: Game, entries: Entries, until: int) -> None:
        """It stops as soon as `until` entries are matched."""
        self._games = [game, *(on_split(game, split) for split in GameInfo(game).splits)]
        self._entries, self._episodes = entries, 0
        self.matched: set[Entry] = set()
        self.met: Counter[Entry] = Counter()
        self.complete = self.has_fixed_opening = False
        self._action_counts: dict[Entry, float] = {}
        if until and not isinstance(game, LoggedGame):
            with crashes_explained(f"{name_of(game)} could not be searched for the states of a table."):
                self._match(until)

    def explain(self, entry: Entry) -> str:
        """Why an entry has no match."""
        agent, observation = entry
        seen = [text for other, text in self.met if agent in (other, EVERY_AGENT)]
        if observation in seen:
            return f"At {observation!r:.120}, the game allows none of its actions, {listed([*self._entries[entry]])}."
        nearest = get_close_matches(observation, seen[:_COMPARED], n=1, cutoff=0)
        instead = f"The game's nearest is {nearest[0]!r:.120}." if nearest else "That agent never acts in the game."
        return f"It has {observation!r:.120} for {agent}. {instead}"

    def _match(self, until: int) -> None:
        for agent, view in self._decisions():
            self.met[agent, view.observation] += 1
            self._action_counts[agent, view.observation] = len(view.actions) if view.actions else inf
            for entry in self._entries.keys() & {(agent, view.observation), (EVERY_AGENT, view.observation)}:
                actions = self._entries[entry]
                if not actions or not set(actions).isdisjoint(view.actions or ()):
                    self.matched.add(entry)
            if len(self.matched) >= until:
                return

    def _decisions(self) -> Iterator[tuple[str, View]]:
        while self._episodes < _EPISODES and self.met.total() < _DECISIONS:
            yield from _random_episode(self._games[self._episodes % len(self._games)], derive("fit", self._episodes))
            self._episodes += 1
        agents = {agent for agent, _ in self._entries}
        always = [
            entry for entry, count in self.met.items() if count >= self._episodes and self._action_counts[entry] < inf
        ]
        self.has_fixed_opening = any(agents & {agent, EVERY_AGENT} for agent, _ in always)
        info = GameInfo(self._games[0])
        if not info.starts:
            self.complete = all(count >= _OFTEN * self._action_counts[entry] for entry, count in self.met.items())
        elif not info.estimate_size or info.estimate_size() < 10 * _STATES:
            yield from self._every_decision()

    def _every_decision(self) -> Iterator[tuple[str, View]]:
        """Breadth first and lazily. A `GameGraph` cannot stop at a match, and refuses a game with a cycle."""
        games: Any = self._games
        unvisited, keys = deque(state for game in games for _, state in game.starts()), set[Any]()
        while unvisited and len(keys) < _STATES:
            state = unvisited.popleft()
            if state.key() in keys or not state.to_act():
                continue
            keys.add(state.key())
            views = {agent: state.view(agent) for agent in state.to_act()}
            yield from views.items()
            for actions in product(*(view.actions or () for view in views.values())):
                ways = state.successors(dict(zip(views, actions, strict=True)))
                unvisited += [after for _, after, outcome in ways if not (outcome.terminated or outcome.truncated)]
        self.complete = not unvisited


def _random_episode(game: Game, seed: int) -> Iterator[tuple[str, View]]:
    """It ends at an action that is free text, which may call a tool, and is nothing that a table could play."""
    state = game.start(seed)
    try:
        for step in range(_DECISIONS):
            views = {agent: state.view(agent) for agent in state.to_act()}
            yield from views.items()
            actions = {agent: any_action(view, seed, step, agent) for agent, view in views.items()}
            if not actions or None in actions.values():
                return
            outcome = state.step(actions)
            if outcome.terminated or outcome.truncated:
                return
    finally:
        close_state(state)
