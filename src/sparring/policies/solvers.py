"""OpenSpiel's solvers as policies: CFR+ and Monte Carlo tree search."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY
from typing import Any

import pyspiel
from pydantic import PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.errors import SparringError
from sparring.core.registry import STRICT
from sparring.core.seeding import derive
from sparring.games import View
from sparring.games.adapters.openspiel import OpenSpielGame, OpenSpielState
from sparring.policies.base import Decision, Request
from sparring.policies.distribution import Distribution

_DEFAULT_WORK = 2_500_000  # histories visited over all iterations


@dataclass(config=STRICT)
class CFR(Distribution):
    """The average strategy of OpenSpiel's CFR+, which nears an equilibrium in two-player zero-sum games.

    Attributes:
        iterations: By default 1,000, or fewer where those would take more than some seconds.
        max_histories: A larger game is refused.
    """

    iterations: PositiveInt | None = None
    _: KW_ONLY
    max_histories: PositiveInt = 50_000
    game: Any

    def __post_init__(self) -> None:
        game = self.game
        if not isinstance(game, OpenSpielGame) or game.simultaneous or not game.has_information_state:
            raise SparringError("cfr solves only turn-based OpenSpiel games that have information states.")
        size = game.estimate_size(walks=256)
        if size > self.max_histories:
            raise SparringError(
                f"{game.name} has about {size:.2g} histories, too many for cfr. The limit is "
                f"{self.max_histories:,}; raise it with cfr(max_histories=N)."
            )
        decisions = [state for _, start in game.starts() for state in _decisions(start)]
        solver = pyspiel.CFRPlusSolver(game.spiel)
        for _ in range(self.iterations or max(50, min(1000, int(_DEFAULT_WORK / size)))):
            solver.evaluate_and_update_policy()
        average = solver.average_policy()
        # States that OpenSpiel tells apart but our words do not, such as suits, are equivalent.
        self._strategy: dict[tuple[str, View], list[float]] = {}
        for state in decisions:
            [agent] = state.to_act()
            chances = average.action_probabilities(state.spiel)
            actions = state.legal(state.spiel.current_player())
            self._strategy[agent, state.view(agent)] = [chances[action] for action in actions.values()]

    def distribution(self, agent: str, view: View) -> list[float]:
        if (agent, view) not in self._strategy:
            raise SparringError(f"This cfr policy solved {self.game.name}, and cannot play another game.")
        return self._strategy[agent, view]


def _decisions(state: OpenSpielState) -> Iterator[OpenSpielState]:
    for agent in state.to_act():
        yield state
        for action in state.view(agent).actions or ():
            for _, successor, _ in state.successors({agent: action}):
                yield from _decisions(successor)


@dataclass(frozen=True, config=STRICT)
class MCTS:
    """OpenSpiel's Monte Carlo tree search, as in mcts:100.

    The defaults are those of the MARS paper's opponent. Where cards are hidden it searches one random
    redraw of them, so it never peeks, but it plays such games poorly.

    Attributes:
        iterations: Searches per action.
        rollouts: Random games that value each new leaf.
        exploration: The UCT constant.
    """

    iterations: PositiveInt = 100
    rollouts: PositiveInt = 10
    exploration: PositiveFloat = 2.0
    batch_invariant = True

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        return [Decision(self._search(request)) for request in requests]

    def _search(self, request: Request) -> str:
        state = request.branch(request.seed) if request.branch else None
        if not isinstance(state, OpenSpielState) or state.game.simultaneous:
            raise SparringError("mcts plays only OpenSpiel games in which one player acts at a time.")
        bot = pyspiel.MCTSBot(
            game=state.game.spiel,
            evaluator=pyspiel.RandomRolloutEvaluator(self.rollouts, derive(request.seed, "rollouts") % 2**31),
            uct_c=self.exploration,
            max_simulations=max(self.iterations, 2),  # the first one only values the root
            max_memory_mb=1000,
            solve=False,
            seed=derive(request.seed, "search") % 2**31,
            verbose=False,
        )
        names = {action: name for name, action in state.legal(state.spiel.current_player()).items()}
        return names[bot.step(state.spiel)]
