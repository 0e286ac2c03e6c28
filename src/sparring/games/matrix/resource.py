"""A game of one action, whose equilibrium depends on the number of agents and is known for each."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveFloat
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.games.array_game import Array, ArrayGame
from sparring.games.base import View
from sparring.games.rng import Seeds


@dataclass(config=STRICT)
class Resource(ArrayGame):
    """Each agent picks a small or a large resource, which is split equally among those who picked it.

    Attributes:
        small, large: What they are worth.
        announced: An agent's first feature is 6 / `players`, for a plain network, which cannot count them.
    """

    players: Annotated[int, Field(ge=2, le=1000)] = 3
    small: PositiveFloat = 1.0
    large: PositiveFloat = 2.0
    announced: bool = False

    moves = ("small", "large")
    rules = "All players pick a resource at the same time. Each resource is split equally among those who picked it."
    scoring = "solo"
    worst_return = 0.0

    def __post_init__(self) -> None:
        changed = "" if (self.small, self.large) == (1, 2) else f", small={self.small:g}, large={self.large:g}"
        announced = ", announced=true" if self.announced else ""
        self.name = f"resource(players={self.players}{changed}{announced})"
        self.agents = tuple(f"player_{seat}" for seat in range(self.players))
        self.entities = (("self", 1, 1), ("resources", 2, 1), ("agents", self.players - 1, 0))
        self._worth = np.array([self.small, self.large])

    def initial(self, seeds: Seeds) -> Array:
        return np.zeros((len(seeds), 1))

    def advance(self, states: Array, actions: Array, seeds: Seeds) -> tuple[Array, Array, Array]:
        on_large = actions.sum(1, keepdims=True)
        takers = np.where(actions, on_large, self.players - on_large)
        return states, self._worth[actions] / takers, np.ones(len(states), bool)

    def features(self, states: Array) -> Array:
        return np.tile([6 / self.players if self.announced else 1.0, *self._worth], (len(states), self.players, 1))

    def describe(self, state: Array, seat: int) -> str:
        return f"There are {self.players} players. Small is worth {self.small:g}, and large {self.large:g}."

    def exact_metrics(
        self, probabilities: Callable[[str, Sequence[View]], Sequence[Sequence[float]]]
    ) -> dict[str, float]:
        """`gain` is what a player would win by changing its own action alone, as a mean over the players.

        It is exact for a policy with latents too: each agent draws its own, so their actions are independent.
        """
        state = self.start(0)
        chances = np.array([probabilities(agent, [state.view(agent)])[0] for agent in self.agents])
        values = np.array([self._values(np.delete(chances, seat, 0)) for seat in range(self.players)])
        earned = (chances * values).sum(1)
        gain = float((values.max(1) - earned).mean())
        return {"gain": gain, "return": float(earned.mean()), "large": float(chances[:, 1].mean()), "score": -gain}

    def _values(self, others: Array) -> Array:
        """What each action pays against the [others, actions] chances."""
        on_large = reduce(np.convolve, others)  # the chance that 0, 1, ... of them are there
        return self._worth * (np.stack([on_large[::-1], on_large]) / np.arange(1, self.players + 1)).sum(1)
