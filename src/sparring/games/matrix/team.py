"""Matrix games for a team of two, which are small enough to show where a learner must fail."""

from collections.abc import Callable, Sequence
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.games.array_game import Array, ArrayGame
from sparring.games.base import State, View
from sparring.games.rng import Seeds

Probabilities = Callable[[str, Sequence[View]], Sequence[Sequence[float]]]


class _Team(ArrayGame):
    agents = ("player_0", "player_1")
    scoring = "team"
    hides_nothing = True

    def _chances(self, probabilities: Probabilities, state: State) -> Array:
        """[the first agent's actions, the second's]"""
        first, second = (probabilities(agent, [state.view(agent)])[0] for agent in self.agents)
        return np.outer(first, second)


class _OneShot(_Team):
    moves = ("A", "B", "C")

    def _set_up(self, payoffs: Array) -> None:
        """They must be symmetric, as both agents get the same rules."""
        self.payoffs, self.worst_return = payoffs, float(payoffs.min())
        pairs = zip(*np.triu_indices(len(payoffs)), strict=True)
        cases = ", ".join(f"{self.moves[a]} with {self.moves[b]} pays {payoffs[a, b]:g}" for a, b in pairs)
        self.rules = f"You and your partner each make one move, at the same time, and both get the same: {cases}."

    def initial(self, seeds: Seeds) -> Array:
        return np.zeros((len(seeds), 1))

    def advance(self, states: Array, actions: Array, seeds: Seeds) -> tuple[Array, Array, Array]:
        paid = self.payoffs[actions[:, 0], actions[:, 1]]
        return states, np.column_stack([paid, paid]), np.ones(len(states), bool)

    def features(self, states: Array) -> Array:
        return np.ones((len(states), 2, 1))

    def describe(self, state: Array, seat: int) -> str:
        return "Make your move."

    def exact_metrics(self, probabilities: Probabilities) -> dict[str, float]:
        return _judged((self._chances(probabilities, self.start(0)) * self.payoffs).sum())


@dataclass(config=STRICT)
class Trap(_OneShot):
    """Agreeing on A, B or C pays a team 5, 10 or 20, and disagreeing -20. So each habit is hard to leave alone."""

    name = "trap"

    def __post_init__(self) -> None:
        self._set_up(np.where(np.eye(3), np.diag([5.0, 10.0, 20.0]), -20.0))


@dataclass(kw_only=True, config=STRICT)
class Penalty(_OneShot):
    """A pays a team 8 if both play it, and costs `penalty` if only one does. All else pays 0."""

    name = "penalty"
    penalty: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 12.0

    def __post_init__(self) -> None:
        alone = -self.penalty
        self._set_up(np.array([[8, alone, alone], [alone, 0, 0], [alone, 0, 0]], float))


@dataclass(config=STRICT)
class TwoStep(_Team):
    """One agent picks a game that always pays 7, or one that pays 8 only if both choose well. From QMIX's paper."""

    name = "two-step"
    moves = ("A", "B")
    worst_return = 0.0
    rules = (
        "You and your partner move twice, at the same time, and both get the same. In the first step, the move of "
        "player_0 picks game A or game B. Game A then pays 7, whatever you do. Game B pays 8 if both play B, 1 if one "
        "does, and 0 if neither does."
    )
    # A state is 0 in the first step, 1 in game A, 2 in game B, and 3 at the end.
    _places: ClassVar = ("This is the first step.", "This is game A.", "This is game B.", "The game is over.")
    _payoffs: ClassVar = np.array([[[0, 0], [0, 0]], [[7, 7], [7, 7]], [[0, 1], [1, 8]]], float)

    def initial(self, seeds: Seeds) -> Array:
        return np.zeros(len(seeds), np.int64)

    def advance(self, states: Array, actions: Array, seeds: Seeds) -> tuple[Array, Array, Array]:
        paid = self._payoffs[states, actions[:, 0], actions[:, 1]]
        return np.where(states > 0, 3, 1 + actions[:, 0]), np.column_stack([paid, paid]), states > 0

    def features(self, states: Array) -> Array:
        return np.eye(4, 3)[states, None].repeat(2, 1)

    def describe(self, state: Array, seat: int) -> str:
        return f"You are {self.agents[seat]}. {self._places[state]}"

    def exact_metrics(self, probabilities: Probabilities) -> dict[str, float]:
        picks, values = self._chances(probabilities, self.start(0)).sum(1), []
        for action, payoffs in zip(self.moves, self._payoffs[1:], strict=True):
            state = self.start(0)
            state.step(dict.fromkeys(self.agents, action))
            values.append((self._chances(probabilities, state) * payoffs).sum())
        return _judged(picks @ values)


def _judged(value: float) -> dict[str, float]:
    return dict.fromkeys(("expected_return", "score"), float(value))
