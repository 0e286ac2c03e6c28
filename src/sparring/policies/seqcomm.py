"""SeqComm: the chair of `in-turn(order=intention)`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from random import Random
from statistics import fmean
from typing import Any

from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.errors import SparringError
from sparring.core.registry import STRICT
from sparring.credit.estimator import Fraction
from sparring.games.wrappers.in_turn import CHAIR
from sparring.policies import Decision, Request, load_policy


@dataclass(config=STRICT, eq=False)
class SeqComm:
    """SeqComm's order of moves: the agent that expects most from moving next does. It chairs the game `in-turn`.

        intention_i = the mean over rollouts in which i moves next of (sum_k gamma^k * the players' mean r_k) / horizon

    Train with order=random, as the recipe `seqcomm` does, so that each order has been learnt. Then play with
    order=intention and chair=seqcomm(base=RUN). A tie goes to the first agent.

    Paper: arXiv:2209.12713.
    Follows: the paper's first version for the intention. Ours: the game's `branch` stands in for a learned model, only
    moves are shared and not hidden states, each place is filled once the moves before it are known, and the defaults.

    Attributes:
        base: The policy that plays every agent in the rollouts, without memory. Training does not change it.
        orders: Rollouts for each agent. In each, all later places are filled at random.
        horizon: Steps of the game in each rollout.
        gamma: The discount for each of those.
    """

    base: Any
    _: KW_ONLY
    orders: PositiveInt = 2
    horizon: PositiveInt = 5
    gamma: Fraction = 0.99
    game: Any = None

    def __post_init__(self) -> None:
        self._policy = load_policy(self.base, self.game)

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        return [Decision(max(own, key=own.__getitem__)) for own in map(self.intentions, requests)]

    def intentions(self, request: Request) -> dict[str, float]:
        """Of each agent that is yet to move. All meet the same luck."""
        if request.agent != CHAIR or not request.branch:
            raise SparringError(
                "seqcomm is the chair of in-turn(order=intention), in a game whose states can `branch`."
            )
        lucks = [f"{request.seed} {number}" for number in range(self.orders)]
        return {a: fmean(self._imagine(request, a, Random(x)) for x in lucks) for a in request.view.actions or ()}

    def _imagine(self, request: Any, leader: str, luck: Random) -> float:
        state, total = request.branch(luck.getrandbits(63)), 0.0
        players, start = [agent for agent in state.game.agents if agent not in state.game.cast], state.tick
        outcome = state.step({CHAIR: leader})
        while state.tick < start + self.horizon and state.to_act() and not (outcome.terminated or outcome.truncated):
            view, weight = state.view(state.mover), self.gamma ** (state.tick - start)
            asked = Request(view=view, agent=state.mover, seed=luck.getrandbits(63))
            action = luck.choice(view.actions) if state.mover == CHAIR else self._policy.act([asked])[0].action
            outcome = state.step({state.mover: action})
            total += weight * fmean(outcome.rewards.get(agent, 0.0) for agent in players)
        return total / self.horizon
