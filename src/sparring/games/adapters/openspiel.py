"""Any OpenSpiel game behind our interface. Our named games subclass it to put the state into words.

As in OpenSpiel, a `player` is an agent's index.
"""

import os
import sys
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from math import prod
from typing import Any

import pyspiel

from sparring.core.errors import SparringError, unknown
from sparring.core.seeding import derive, pick
from sparring.games.base import Outcome, Scoring, View, check_actions

_Type = pyspiel.GameType
_MOST_FEATURES = 1000  # every view has them, whoever plays


class OpenSpielState:
    """One episode. It always rests at a decision or at the end: chance is resolved on the way."""

    def __init__(self, game: "OpenSpielGame", spiel: Any, seed: int, paid: Sequence[float] = ()) -> None:
        self.game, self.spiel = game, spiel
        self._seed, self._draws = seed, 0
        # Rewards are changes in `returns()`, because `rewards()` repeats itself across chance nodes.
        self._paid = paid or [0.0] * len(game.agents)
        self._forfeited = False
        self._action_ids: dict[int, dict[str, int]] = {}

    def to_act(self) -> Sequence[str]:
        player = self.spiel.current_player()
        if self._forfeited or self.spiel.is_terminal():
            return ()
        if player >= 0:
            return (self.game.agents[player],)
        return tuple(agent for player, agent in enumerate(self.game.agents) if self.legal(player))

    def view(self, agent: str) -> View:
        player = self.game.agents.index(agent)
        observation, features = self.game.observe(self.spiel, player), self.game.features(self.spiel, player)
        return View(
            observation=observation, actions=tuple(self.legal(player)), rules=self.game.rules, features=features
        )

    def step(self, actions: Mapping[str, str]) -> Outcome:
        self._apply(self.spiel, actions)
        self._action_ids = {}
        self.resolve_chance()
        return self._pay(self.spiel.returns())

    def forfeit(self, agents: Collection[str]) -> Outcome:
        """End the episode at the worst payoff for these agents, so that no legal play pays less."""
        game, worst = self.game, self.game.spiel.min_utility()
        others, innocent = list(self._paid), len(game.agents) - len(agents)
        if game.scoring == "team":
            others = [worst] * len(others)
        elif game.constant_sum and innocent:
            others = [(game.spiel.utility_sum() - worst * len(agents)) / innocent] * len(others)
        self._forfeited = True
        return self._pay([worst if name in agents else x for name, x in zip(game.agents, others, strict=True)])

    def branch(self, agent: str, seed: int) -> "OpenSpielState":
        if self.game.perfect_information:
            return OpenSpielState(self.game, self.spiel.clone(), seed, self._paid)
        sampler = pyspiel.UniformProbabilitySampler(seed % 2**31, 0.0, 1.0)
        try:
            with native_errors_hidden():
                redrawn = self.spiel.resample_from_infostate(self.game.agents.index(agent), sampler)
        except pyspiel.SpielError as error:
            raise SparringError(
                f"{self.game.name} cannot redraw what a player does not see, so a search would peek. "
                "Use a policy that does not search."
            ) from error
        return OpenSpielState(self.game, redrawn, seed, self._paid)

    def successors(self, actions: Mapping[str, str]) -> Iterator[tuple[float, "OpenSpielState", Outcome]]:
        moved = self.spiel.clone()
        self._apply(moved, actions)
        for probability, spiel in chance_paths(moved):
            state = OpenSpielState(self.game, spiel, self._seed, self._paid)
            yield probability, state, state._pay(spiel.returns())

    def key(self) -> Hashable:
        return self.game.key(self.spiel)

    def information_key(self, agent: str) -> Hashable:
        player = self.game.agents.index(agent)
        if self.game.perfect_information:
            return self.key()
        if self.game.has_information_state:
            return self.spiel.information_state_string(player)
        return tuple(self._recall(player))

    def legal(self, player: int) -> dict[str, int]:
        """OpenSpiel's id of each legal action, by name."""
        if player not in self._action_ids:
            legal = () if self.spiel.is_terminal() else self.spiel.legal_actions(player)
            names = [self.game.name_action(self.spiel, player, action) for action in legal]
            if len(set(names)) < len(names) or "" in names:
                names = [f"{name} #{action}".strip() for name, action in zip(names, legal, strict=True)]
            self._action_ids[player] = dict(zip(names, legal, strict=True))
        return self._action_ids[player]

    def resolve_chance(self) -> None:
        """Play chance's actions until somebody has to decide."""
        while self.spiel.is_chance_node():
            outcomes, probabilities = zip(*self.spiel.chance_outcomes(), strict=True)
            self.spiel.apply_action(outcomes[pick(probabilities, self._seed, self._draws)])
            self._draws += 1

    def _apply(self, spiel: Any, actions: Mapping[str, str]) -> None:
        # OpenSpiel itself accepts many illegal actions without a word.
        agents, player = self.game.agents, spiel.current_player()
        if player >= 0 and not self._forfeited and actions.get(agents[player]) in self.legal(player):
            spiel.apply_action(self.legal(player)[actions[agents[player]]])
            return
        # What is left is a simultaneous step, or an illegal one.
        legal = {agent: self.legal(agents.index(agent)) for agent in self.to_act()}
        check_actions(actions, legal)
        spiel.apply_actions([legal[agent][actions[agent]] if agent in legal else 0 for agent in agents])

    def _pay(self, returns: Sequence[float]) -> Outcome:
        rewards = {a: now - paid for a, now, paid in zip(self.game.agents, returns, self._paid, strict=True)}
        self._paid = returns
        return Outcome(rewards=rewards, terminated=self._forfeited or self.spiel.is_terminal())

    def _recall(self, player: int) -> Iterator[Hashable]:
        """All that an agent has seen and done, for games that keep no such record themselves."""
        replay, history = self.game.spiel.new_initial_state(), self.spiel.history()
        while (done := len(replay.history())) < len(history):
            if not replay.is_chance_node():
                yield replay.observation_string(player)
            if replay.is_simultaneous_node():
                yield history[done + player]
                replay.apply_actions(history[done : done + len(self.game.agents)])
            else:
                if replay.current_player() == player:
                    yield history[done]
                replay.apply_action(history[done])
        yield replay.observation_string(player)


def chance_paths(spiel: Any) -> Iterator[tuple[float, Any]]:
    """Every state that chance alone leads to from here, with its probability."""
    if not spiel.is_chance_node():
        yield 1.0, spiel
        return
    for outcome, probability in spiel.chance_outcomes():
        for rest, state in chance_paths(spiel.child(outcome)):
            yield probability * rest, state


@contextmanager
def native_errors_hidden() -> Iterator[None]:
    """OpenSpiel prints each error from C++ before it raises it, which would double our message."""
    sys.stderr.flush()
    saved, sink = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(sink, 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(sink)


class OpenSpielGame:
    """Any OpenSpiel game, as in openspiel:liars_dice or openspiel:kuhn_poker(players=3).

    Observations and actions are OpenSpiel's own strings, which state no rules.
    """

    verbatim = True
    name = ""
    rules = ""

    def __init__(self, game: str) -> None:
        self.game = game
        self.name = self.name or f"openspiel:{game}"
        self.spiel = _load(game)
        self.agents = tuple(f"player_{player}" for player in range(self.spiel.num_players()))
        kind = self.spiel.get_type()
        self.rules = self.rules or f"You are playing {kind.long_name}. Earn as much as you can."
        self.scoring = _scoring(self.spiel)
        self.return_bounds = (self.spiel.min_utility(), self.spiel.max_utility())
        self.constant_sum = kind.utility in (_Type.Utility.ZERO_SUM, _Type.Utility.CONSTANT_SUM)
        self.simultaneous = kind.dynamics == _Type.Dynamics.SIMULTANEOUS
        self.perfect_information = kind.information == _Type.Information.PERFECT_INFORMATION
        self.has_information_state = kind.provides_information_state_string
        self._own_rng = kind.chance_mode == _Type.ChanceMode.SAMPLED_STOCHASTIC
        # A board is all there is to know; elsewhere OpenSpiel's observation may forget what was seen.
        whole_board = self.perfect_information and not self.simultaneous and kind.provides_observation_string
        self._shows_history = self.has_information_state and not whole_board
        self._tensor = self._choose_tensor(kind)
        if kind.dynamics == _Type.Dynamics.MEAN_FIELD:
            raise SparringError(f"{self.name} is a mean-field game, which has no single agents to play.")
        if kind.action_structs_only:
            raise SparringError(f"{self.name} takes its actions as structures, and does not list them.")
        if not (self.has_information_state or kind.provides_observation_string):
            raise SparringError(f"{self.name} gives its players no text to observe.")

    def start(self, seed: int) -> OpenSpielState:
        spiel = self._reseeded(seed) if self._own_rng else self.spiel
        state = OpenSpielState(self, spiel.new_initial_state(), seed)
        state.resolve_chance()
        return state

    def starts(self) -> Iterator[tuple[float, OpenSpielState]]:
        if self._own_rng:
            raise SparringError(f"{self.name} does not list its chance outcomes, so it cannot be enumerated.")
        for probability, spiel in chance_paths(self.spiel.new_initial_state()):
            yield probability, OpenSpielState(self, spiel, 0)

    def estimate_size(self, walks: int = 16) -> float:
        """Knuth's estimate of the number of histories: the product of the choices along a random walk."""
        total = 0.0
        for walk in range(walks):
            state, width, step = self.spiel.new_initial_state(), 1.0, 0
            while not state.is_terminal() and width < 1e30 and step < 10_000:
                total += width
                players = range(len(self.agents))
                together = state.is_simultaneous_node()
                menus = [state.legal_actions(s) or [0] for s in players] if together else [state.legal_actions()]
                actions = [menu[pick([1] * len(menu), walk, step, i)] for i, menu in enumerate(menus)]
                if together:
                    state.apply_actions(actions)
                else:
                    state.apply_action(*actions)
                width, step = width * prod(map(len, menus)), step + 1
            total += width
        return total / walks

    def observe(self, state: Any, player: int) -> str:
        return state.information_state_string(player) if self._shows_history else state.observation_string(player)

    def features(self, state: Any, player: int) -> tuple[float, ...]:
        return tuple(getattr(state, self._tensor)(player)) if self._tensor else ()

    def name_action(self, state: Any, player: int, action: int) -> str:
        return state.action_to_string(player, action).strip()

    def key(self, state: Any) -> Hashable:
        return tuple(state.history())

    def _choose_tensor(self, kind: Any) -> str | None:
        """The one that holds what the text does, if there is one."""
        recalls = self._shows_history and kind.provides_information_state_tensor
        name = "information_state_tensor" if recalls else "observation_tensor"
        if not (recalls or kind.provides_observation_tensor):
            return None
        try:
            with native_errors_hidden():
                return name if getattr(self.spiel, f"{name}_size")() <= _MOST_FEATURES else None
        except pyspiel.SpielError:  # some games claim one that they do not have
            return None

    def _reseeded(self, seed: int) -> Any:
        """Such a game draws from a generator of its own, so each episode needs a newly seeded copy."""
        kind = self.spiel.get_type()
        for key in ("rng_seed", "seed"):
            if key in kind.parameter_specification:
                return pyspiel.load_game(kind.short_name, self.spiel.get_parameters() | {key: derive(seed) % 2**31})
        raise SparringError(f"{self.name} has an RNG of its own and takes no seed, so its episodes cannot be repeated.")


def _scoring(spiel: Any) -> Scoring:
    utility = spiel.get_type().utility
    if spiel.num_players() == 1 or utility == _Type.Utility.GENERAL_SUM:
        return "solo"
    if utility == _Type.Utility.IDENTICAL:
        return "team"
    return "win-loss" if spiel.max_utility() <= 1 else "margin"


def _load(game: str) -> Any:
    name = game.partition("(")[0]
    if name not in pyspiel.registered_names():
        import_module("open_spiel.python.games")  # registers the games that are written in Python
    if name not in pyspiel.registered_names():
        raise unknown("OpenSpiel game", name, pyspiel.registered_names())
    try:
        with native_errors_hidden():
            return pyspiel.load_game(game)
    except (pyspiel.SpielError, LookupError, ValueError) as error:
        raise SparringError(f"OpenSpiel cannot load {game!r}: {' '.join(str(error).split())}") from error
