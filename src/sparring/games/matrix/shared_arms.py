"""A bandit for several selfish players, who split the reward of an arm that they share."""

from collections.abc import Collection, Mapping, Sequence
from random import Random
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.games import Outcome, View, check_actions


@dataclass(kw_only=True, config=STRICT)
class SharedArms:
    """In each round every player pulls an arm of unknown mean, and those on one arm split its noisy reward.

    A player sees its own arm's whole reward. The metrics are means over the rounds: `regret` is what a player would
    gain in expectation by moving alone, and `equilibrium` the share of rounds in which none would.

    Attributes:
        means: Of each arm's reward.
        concentration: With it as c, a reward is drawn from Beta(c * mean, c * (1 - mean)).
    """

    players: Annotated[int, Field(ge=2, le=1000)] = 4
    means: Annotated[tuple[Annotated[float, Field(gt=0, lt=1)], ...], Field(min_length=2)] = (0.9, 0.5, 0.2)
    rounds: PositiveInt = 1000
    concentration: PositiveFloat = 10.0

    name = "shared-arms"
    scoring = "solo"
    worst_return = 0.0

    def __post_init__(self) -> None:
        self.agents = tuple(f"player_{number}" for number in range(self.players))
        self.moves = tuple(f"arm {number}" for number in range(len(self.means)))
        self.rules = (
            f"In each round, {self.players} players each pull an arm at once. Those on one arm split its reward."
        )

    def start(self, seed: int) -> "SharedArmsState":
        return SharedArmsState(self, seed)


class SharedArmsState:
    def __init__(self, game: SharedArms, seed: int) -> None:
        self._game, self._luck, self.round = game, Random(seed), 0
        self._last = dict[str, tuple[str, float, int]]()  # each player's arm, its whole reward, and how many shared it
        self._regret, self._settled, self._earned = 0.0, 0, dict.fromkeys(game.agents, 0.0)

    def to_act(self) -> Sequence[str]:
        return self._game.agents if self.round < self._game.rounds else ()

    def view(self, agent: str) -> View:
        """The features are the last arm one-hot, its whole reward, and the player's share."""
        game, (arm, paid, count) = self._game, self._last.get(agent, ("", 0.0, 1))
        text = f"You pulled {arm}. It paid {paid:.3f}, and you got {paid / count:.3f}." if arm else "Pull an arm."
        features = (*(float(arm == move) for move in game.moves), paid, paid / count)
        return View(observation=text, actions=game.moves, rules=game.rules, features=features)

    def step(self, actions: Mapping[str, str]) -> Outcome:
        check_actions(actions, dict.fromkeys(self.to_act(), self._game.moves))
        game, arms = self._game, [actions[agent] for agent in self.to_act()]
        means, size = dict(zip(game.moves, game.means, strict=True)), game.concentration
        paid = {arm: self._luck.betavariate(size * mean, size * (1 - mean)) for arm, mean in means.items()}
        count = {arm: arms.count(arm) for arm in means}
        gains = [
            max(x / (count[to] + (to != arm)) for to, x in means.items()) - means[arm] / count[arm] for arm in arms
        ]
        self._last = {agent: (arm, paid[arm], count[arm]) for agent, arm in zip(game.agents, arms, strict=True)}
        self.round += 1
        self._regret, self._settled = self._regret + sum(gains) / len(gains), self._settled + (max(gains) < 1e-12)
        rewards = {agent: whole / sharers for agent, (_, whole, sharers) in self._last.items()}
        self._earned = {agent: total + rewards[agent] for agent, total in self._earned.items()}
        metrics = {"regret": self._regret / self.round, "equilibrium": self._settled / self.round}
        return Outcome(rewards=rewards, terminated=self.round == game.rounds, metrics=metrics)

    def forfeit(self, agents: Collection[str]) -> Outcome:
        """The episode ends, and the offenders lose what they have earned."""
        self.round = self._game.rounds
        return Outcome(rewards={agent: -self._earned[agent] for agent in agents}, terminated=True)
