"""Any OpenSpiel game behind our interface. Our named games subclass it to put the state into words."""

from collections.abc import Hashable, Iterator
from importlib import import_module
from math import prod
from typing import Any

import pyspiel

from sparring.errors import SparringError, unknown
from sparring.games.interface import Scoring
from sparring.games.openspiel_state import OpenSpielState, chance_paths, native_errors_hidden
from sparring.seeds import derive, pick

_Type = pyspiel.GameType
_MOST_FEATURES = 1000  # every view has them, whoever plays


class OpenSpielGame:
    """Any OpenSpiel game, as in openspiel:liars_dice or openspiel:kuhn_poker(players=3).

    Observations and moves are OpenSpiel's own strings, which state no rules.
    """

    verbatim = True
    name = ""
    rules = ""

    def __init__(self, game: str) -> None:
        self.game = game
        self.name = self.name or f"openspiel:{game}"
        self.spiel = _load(game)
        self.agents = tuple(f"player_{seat}" for seat in range(self.spiel.num_players()))
        kind = self.spiel.get_type()
        self.rules = self.rules or f"You are playing {kind.long_name}. Earn as much as you can."
        self.scoring = _scoring(self.spiel)
        self.return_bounds = (self.spiel.min_utility(), self.spiel.max_utility())
        self.constant_sum = kind.utility in (_Type.Utility.ZERO_SUM, _Type.Utility.CONSTANT_SUM)
        self.simultaneous = kind.dynamics == _Type.Dynamics.SIMULTANEOUS
        self.perfect_information = kind.information == _Type.Information.PERFECT_INFORMATION
        self.has_information_state = kind.provides_information_state_string
        self._own_luck = kind.chance_mode == _Type.ChanceMode.SAMPLED_STOCHASTIC
        # A board is all there is to know; elsewhere OpenSpiel's observation may forget what was seen.
        whole_board = self.perfect_information and not self.simultaneous and kind.provides_observation_string
        self._shows_history = self.has_information_state and not whole_board
        self._tensor = self._choose_tensor(kind)
        if kind.dynamics == _Type.Dynamics.MEAN_FIELD:
            raise SparringError(f"{self.name} is a mean-field game, which has no seats to fill.")
        if kind.action_structs_only:
            raise SparringError(f"{self.name} takes its moves as structures, and does not list them.")
        if not (self.has_information_state or kind.provides_observation_string):
            raise SparringError(f"{self.name} gives its players no text to observe.")

    def start(self, seed: int) -> OpenSpielState:
        spiel = self._reseeded(seed) if self._own_luck else self.spiel
        state = OpenSpielState(self, spiel.new_initial_state(), seed)
        state.deal()
        return state

    def starts(self) -> Iterator[tuple[float, OpenSpielState]]:
        if self._own_luck:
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
                seats = range(len(self.agents))
                together = state.is_simultaneous_node()
                menus = [state.legal_actions(s) or [0] for s in seats] if together else [state.legal_actions()]
                actions = [menu[pick([1] * len(menu), walk, step, i)] for i, menu in enumerate(menus)]
                state.apply_actions(actions) if together else state.apply_action(*actions)
                width, step = width * prod(map(len, menus)), step + 1
            total += width
        return total / walks

    def observe(self, state: Any, seat: int) -> str:
        return state.information_state_string(seat) if self._shows_history else state.observation_string(seat)

    def features(self, state: Any, seat: int) -> tuple[float, ...]:
        return tuple(getattr(state, self._tensor)(seat)) if self._tensor else ()

    def name_action(self, state: Any, seat: int, action: int) -> str:
        return state.action_to_string(seat, action).strip()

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
        raise SparringError(f"{self.name} draws its own luck and takes no seed, so its episodes cannot be repeated.")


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
