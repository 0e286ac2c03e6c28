"""Training a fresh table to earn what it can from a frozen policy."""

from collections.abc import Callable, Mapping

from sparring.errors import extras_explained
from sparring.games import Game
from sparring.games.interface import players_of, sides_of
from sparring.learn.config import Config
from sparring.learn.lineup import Lineup
from sparring.learn.self_play import SelfPlay
from sparring.play.plans import Plan, Referee
from sparring.policies import Policy
from sparring.policies.interface import HasStates

_LEARNER = {"estimator": "position-baseline", "learning_rate": {"start": 0.3, "end": 0.05}, "betas": (0.8, 0.99)}


def is_costly(policy: Policy) -> bool:
    return isinstance(policy, HasStates) or hasattr(policy, "act_meanwhile") or hasattr(policy, "ended")


def train_response(
    game: Game, frozen: Policy, referee: Referee, updates: int, seed: int, progress: Callable[[], None]
) -> Policy:
    """It plays one side in each group of episodes, and that side moves on from group to group."""
    settings = {"updates": updates, "episodes": 64, "group_size": 8, "seed": seed, **referee.model_dump()}
    config = Config.model_validate({"game": game, "policy": "trainable-table", "learner": _LEARNER, **settings})
    with extras_explained():
        lineup = Lineup(config, [game])
    source = _AgainstFrozen([game], lineup, config)
    source.frozen = frozen
    for update in range(1, updates + 1):
        with lineup.learning():
            lineup.update(source.next(update)[0])
        progress()
    return lineup.policy


class _AgainstFrozen(SelfPlay):
    frozen: Policy

    def _plans(self, update: int, last: Mapping[str, float], *, warm: bool) -> list[Plan]:
        plans, game = super()._plans(update, last, warm=warm), self._games[0]
        frozen = dict.fromkeys(players_of(game), ("frozen", self.frozen))
        seatings = [{**plans[0].seats, **frozen, **{x: plans[0].seats[x] for x in side}} for side in sides_of(game)]
        return [plan._replace(seats=seatings[plan.group % len(seatings)]) for plan in plans]
