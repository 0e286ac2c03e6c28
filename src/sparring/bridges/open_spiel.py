"""Our policies as OpenSpiel's, for its best responses, its bots and its other algorithms."""

from collections.abc import Mapping
from typing import Any

from open_spiel.python import policy as spiel_policy

from sparring.core.errors import SparringError
from sparring.games import View, load_game
from sparring.games.adapters.openspiel import OpenSpielGame, OpenSpielState
from sparring.games.base import name_of
from sparring.policies import Request
from sparring.policies.base import HasProbabilities, knows_probabilities
from sparring.policies.loading import load_policy_mapping


def to_openspiel(game: Any, *policies: Any) -> spiel_policy.Policy:
    """One policy for all agents, or one for each, as a `Policy` of OpenSpiel's. Its `game` is OpenSpiel's game.

    The game must run on OpenSpiel, as `leduc` and `openspiel:STRING` do, and the policies must know their
    probabilities. Each is asked once about each view, so convert it again after more training.
    """
    game = load_game(game)
    if not isinstance(game, OpenSpielGame):
        raise SparringError(f"{name_of(game)} is not a game of OpenSpiel's, so no policy of OpenSpiel's can play it.")
    loaded = {}
    for agent, (label, policy) in load_policy_mapping(policies, game).items():
        if not knows_probabilities(policy):
            raise SparringError(
                f"{label} does not know its own probabilities, which OpenSpiel asks for. Tables, networks, cfr, random "
                "and language models in choose mode do."
            )
        loaded[agent] = policy
    return ToOpenSpiel(game, loaded)


class ToOpenSpiel(spiel_policy.Policy):
    """Shows each agent's policy its view of OpenSpiel's state, and nothing more."""

    def __init__(self, game: OpenSpielGame, policies: Mapping[str, HasProbabilities]) -> None:
        super().__init__(game.spiel, list(range(len(game.agents))))
        self._game, self._policies = game, policies
        self._known: dict[tuple[str, View], list[float]] = {}

    def action_probabilities(self, state: Any, player_id: int | None = None) -> dict[int, float]:
        player = state.current_player() if player_id is None else player_id
        if player < 0 or not state.legal_actions(player):
            raise SparringError("Ask about a player who is to act. Where several are, name one with `player_id`.")
        agent = self._game.agents[player]
        view = OpenSpielState(self._game, state, seed=0).view(agent)
        if (agent, view) not in self._known:
            [row] = self._policies[agent].probabilities([Request(view=view, agent=agent)])
            self._known[agent, view] = [*map(float, row)]
        return dict(zip(state.legal_actions(player), self._known[agent, view], strict=True))
