"""OpenSpiel's policies as ours. They read a state and ours a view, so each view needs a state that fits it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
import pyspiel

from sparring.core.errors import SparringError, cause_of
from sparring.core.user_code import user_code
from sparring.games import Game, View
from sparring.games.adapters.openspiel import OpenSpielGame, OpenSpielState
from sparring.games.base import name_of
from sparring.policies.base import Decision, Request
from sparring.policies.distribution import menu_of

_MOST_HISTORIES = 2_000_000  # of a game whose states are listed
_ROUNDING = 1e-6


class FromOpenSpiel:
    """Plays an object that has OpenSpiel's `action_probabilities`, scaled to sum to 1 over the legal actions.

    It is asked about a state that the agent cannot tell from the true one, so it cannot peek. In a small game that
    comes from a list of all states, and else from redrawing what is hidden.
    """

    batch_invariant = True

    def __init__(self, policy: Any, game: Game | None) -> None:
        if not isinstance(game, OpenSpielGame):
            given = f"{name_of(game)} is not one" if game else "none was given"
            raise SparringError(f"An OpenSpiel policy needs a game of OpenSpiel's, such as leduc, and {given}.")
        own = getattr(policy, "game", None)
        if isinstance(own, pyspiel.Game) and _identity(own) != _identity(game.spiel):
            raise SparringError(f"This OpenSpiel policy is for {own}, but {game.name} is {game.spiel}.")
        self.spiel_policy, self.game = policy, game
        self._listed = game.estimate_size(walks=256) <= _MOST_HISTORIES

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        rows = self._rows(requests)
        return [menu_of(row, request.view).draw(request.seed) for request, row in zip(requests, rows, strict=True)]

    def probabilities(self, requests: Sequence[Request]) -> list[list[float]] | None:
        return self._rows(requests) if self._listed else None

    def _rows(self, requests: Sequence[Request]) -> list[list[float]]:
        rows, known = [], dict[tuple[str, View], list[float]]()
        for request in requests:
            # A board does not show the moves that led to it, which OpenSpiel's policies may read.
            if request.branch and (self.game.perfect_information or not self._listed):
                rows.append(self._ask(self._redrawn(request), request.agent))
                continue
            if (key := (request.agent, request.view)) not in known:
                known[key] = self._at_view(*key)
            rows.append(known[key])
        return rows

    def _redrawn(self, request: Request) -> Any:
        try:
            state: Any = request.branch and request.branch(request.seed)
        except SparringError as error:
            raise SparringError(
                f"An OpenSpiel policy cannot play {self.game.name}: the game is too large to list its states, and "
                "OpenSpiel cannot redraw what a player does not see."
            ) from error
        return state.spiel

    def _at_view(self, agent: str, view: View) -> list[float]:
        states = _states_by_view(self.game).get((agent, view)) if self._listed else None
        if not states:
            raise SparringError(f"An OpenSpiel policy found no state of {self.game.name} for {view.observation!r:.80}.")
        first, *others = (self._ask(state, agent) for state in states)
        if others and not np.allclose(others, first, rtol=0, atol=_ROUNDING):
            raise SparringError(
                f"This OpenSpiel policy has no exact value in {self.game.name}: it tells apart histories after which "
                f"{agent} has the same view, {view.observation!r:.80}. Use `play` or `arena`."
            )
        return first

    def _ask(self, state: Any, agent: str) -> list[float]:
        player = self.game.agents.index(agent)
        try:
            with user_code("An OpenSpiel policy"):
                chances = _action_probabilities(self.spiel_policy, state, player)
                row = np.array([float(chances.get(action, 0)) for action in state.legal_actions(player)])
        except Exception as error:
            raise SparringError(
                f"An OpenSpiel policy failed for {self._place(state, player)}: {cause_of(error)}."
            ) from error
        if not (row.min() >= 0 and 0 < row.sum() < np.inf):
            raise SparringError(
                f"An OpenSpiel policy gives the legal actions the probabilities {row.tolist()} for "
                f"{self._place(state, player)}. Is it for this game and this player?"
            )
        return (row / row.sum()).tolist()  # Deep CFR's network also gives some to illegal actions

    def _place(self, state: Any, player: int) -> str:
        return f"{self.game.agents[player]} of {self.game.name} at {self.game.observe(state, player)!r:.80}"


def _action_probabilities(policy: Any, state: Any, player: int) -> Mapping[int, float]:
    if not state.is_simultaneous_node():
        return policy.action_probabilities(state)
    if isinstance(policy, pyspiel.Policy):  # those in C++ take no player
        return policy.action_probabilities(state.information_state_string(player))
    return policy.action_probabilities(state, player)


def _identity(spiel: Any) -> tuple[str, dict[str, Any]]:
    """Equal for two spellings of one game, such as kuhn_poker and kuhn_poker(players=2)."""
    kind = spiel.get_type()
    return kind.short_name, kind.parameter_specification | spiel.get_parameters()


@lru_cache(4)
def _states_by_view(game: OpenSpielGame) -> dict[tuple[str, View], list[Any]]:
    """For each agent and view, a state of each of OpenSpiel's information states that have it."""
    states, met = defaultdict(list), set()
    for state, player in _decisions(game.spiel.new_initial_state()):
        knows = state.information_state_string(player) if game.has_information_state else state.history_str()
        if (player, knows) not in met:
            met.add((player, knows))
            agent = game.agents[player]
            states[agent, OpenSpielState(game, state, seed=0).view(agent)].append(state)
    return states


def _decisions(start: Any) -> Iterator[tuple[Any, int]]:
    """Every history at which a player is to act, with that player."""
    unvisited = [start]
    while unvisited:
        state = unvisited.pop()
        if state.is_simultaneous_node():
            menus = [state.legal_actions(player) for player in range(state.num_players())]
            yield from ((state, player) for player, menu in enumerate(menus) if menu)
            for actions in product(*(menu or [0] for menu in menus)):
                unvisited.append(state.clone())
                unvisited[-1].apply_actions(actions)
        elif not state.is_terminal():
            if not state.is_chance_node():
                yield state, state.current_player()
            unvisited += map(state.child, state.legal_actions())
