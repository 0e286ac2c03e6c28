"""OpenSpiel's Monte Carlo tree search as a policy."""

from collections.abc import Sequence

import pyspiel
from pydantic import PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.errors import SparringError
from sparring.core.registry import STRICT
from sparring.core.seeding import derive
from sparring.games.adapters.openspiel import OpenSpielState
from sparring.policies.base import Decision, Request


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
