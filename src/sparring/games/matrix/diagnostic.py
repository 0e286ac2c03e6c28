"""Games of one or two steps whose solutions are known, and which show where a learner must fail."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field, PositiveFloat
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.games.array_game import Array, ArrayGame
from sparring.games.base import AGENT, Box, State, View
from sparring.games.rng import Seeds

Probabilities = Callable[[str, Sequence[View]], Sequence[Sequence[float]]]
GAP, _REACH = 0.5, 0.15
_PAIR = ("player_0", "player_1")


class _OneStep(ArrayGame):
    """A game with one state, which ends after one step."""

    @abstractmethod
    def pay(self, actions: Array) -> Array:
        """The [episodes, agents] rewards."""

    def initial(self, seeds: Seeds) -> Array:
        return np.zeros((len(seeds), 1))

    def advance(self, states: Array, actions: Array, seeds: Seeds) -> tuple[Array, Array, Array]:
        return states, self.pay(actions), np.ones(len(states), bool)

    def features(self, states: Array) -> Array:
        return np.ones((len(states), len(self.agents), 1))


class _TeamMatrix(_OneStep):
    agents = _PAIR
    scoring = "team"
    hides_nothing = True
    moves = ("A", "B", "C")

    def _set_up(self, payoffs: Array) -> None:
        """They must be symmetric, as both agents get the same rules."""
        self.payoffs, self.worst_return = payoffs, float(payoffs.min())
        pairs = zip(*np.triu_indices(len(payoffs)), strict=True)
        cases = ", ".join(f"{self.moves[a]} with {self.moves[b]} pays {payoffs[a, b]:g}" for a, b in pairs)
        self.rules = f"You and your partner each make one move, at the same time, and both get the same: {cases}."

    def pay(self, actions: Array) -> Array:
        paid = self.payoffs[actions[:, 0], actions[:, 1]]
        return np.column_stack([paid, paid])

    def describe(self, state: Array, seat: int) -> str:
        return "Make your move."

    def exact_metrics(self, probabilities: Probabilities) -> dict[str, float]:
        return _judged((_joint_chances(probabilities, self.start(0)) * self.payoffs).sum())


@dataclass(config=STRICT)
class Trap(_TeamMatrix):
    """Agreeing on A, B or C pays a team 5, 10 or 20, and disagreeing -20. So each habit is hard to leave alone."""

    name = "trap"

    def __post_init__(self) -> None:
        self._set_up(np.where(np.eye(3), np.diag([5.0, 10.0, 20.0]), -20.0))


@dataclass(kw_only=True, config=STRICT)
class Penalty(_TeamMatrix):
    """A pays a team 8 if both play it, and costs `penalty` if only one does. All else pays 0."""

    name = "penalty"
    penalty: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 12.0

    def __post_init__(self) -> None:
        alone = -self.penalty
        self._set_up(np.array([[8, alone, alone], [alone, 0, 0], [alone, 0, 0]], float))


@dataclass(config=STRICT)
class WhoLeads(_TeamMatrix):
    """A team gets 12 if its first player leads, and 8 if its second leads with care. From SeqComm's paper."""

    name = "who-leads"
    payoffs = np.array([[12, 6, 6], [-6, 8, 0], [-6, 0, 8]], float)
    worst_return = -6.0
    rules = (
        "You and your partner each make one move, at the same time, and both get the same. Two As pay 12, and two Bs "
        "or two Cs 8. A lone A pays 6 if it is player_0's, and -6 if it is player_1's. B with C pays 0."
    )

    def describe(self, state: Array, seat: int) -> str:
        return f"You are {self.agents[seat]}. Make your move."


@dataclass(config=STRICT)
class TwoStep(ArrayGame):
    """One agent picks a game that always pays 7, or one that pays 8 only if both choose well. From QMIX's paper."""

    name = "two-step"
    agents = _PAIR
    scoring = "team"
    hides_nothing = True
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
        picks, values = _joint_chances(probabilities, self.start(0)).sum(1), []
        for action, payoffs in zip(self.moves, self._payoffs[1:], strict=True):
            state = self.start(0)
            state.step(dict.fromkeys(self.agents, action))
            values.append((_joint_chances(probabilities, state) * payoffs).sum())
        return _judged(picks @ values)


def _joint_chances(probabilities: Probabilities, state: State) -> Array:
    """[the first agent's actions, the second's]"""
    first, second = (probabilities(agent, [state.view(agent)])[0] for agent in _PAIR)
    return np.outer(first, second)


def _judged(value: float) -> dict[str, float]:
    return dict.fromkeys(("expected_return", "score"), float(value))


@dataclass(config=STRICT)
class Resource(_OneStep):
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
        self.agents = tuple(f"player_{number}" for number in range(self.players))
        self.entities = (("self", 1, 1), ("resources", 2, 1), ("agents", self.players - 1, 0))
        self._worth = np.array([self.small, self.large])

    def pay(self, actions: Array) -> Array:
        on_large = actions.sum(1, keepdims=True)
        takers = np.where(actions, on_large, self.players - on_large)
        return self._worth[actions] / takers

    def features(self, states: Array) -> Array:
        return np.tile([6 / self.players if self.announced else 1.0, *self._worth], (len(states), self.players, 1))

    def describe(self, state: Array, seat: int) -> str:
        return f"There are {self.players} players. Small is worth {self.small:g}, and large {self.large:g}."

    def exact_metrics(self, probabilities: Probabilities) -> dict[str, float]:
        """`gain` is what a player would win by changing its own action alone, as a mean over the players.

        It is exact for a policy with latents too: each agent draws its own, so their actions are independent.
        """
        state = self.start(0)
        chances = np.array([probabilities(agent, [state.view(agent)])[0] for agent in self.agents])
        values = np.array([self._values(np.delete(chances, own, 0)) for own in range(self.players)])
        earned = (chances * values).sum(1)
        gain = float((values.max(1) - earned).mean())
        return {"gain": gain, "return": float(earned.mean()), "large": float(chances[:, 1].mean()), "score": -gain}

    def _values(self, others: Array) -> Array:
        """What each action pays against the [others, actions] chances."""
        on_large = reduce(np.convolve, others)  # the chance that 0, 1, ... of them are there
        return self._worth * (np.stack([on_large[::-1], on_large]) / np.arange(1, self.players + 1)).sum(1)


@dataclass(config=STRICT)
class TwoModes(_OneStep):
    """Steer through one of two gaps in a wall. A policy that averages a log of both hits the wall between them."""

    name = "two-modes"
    agents = (AGENT,)
    box = Box([-1], [1])
    rules = f"A wall has gaps at -{GAP} and {GAP}. Steer to within {_REACH} of either to earn 1. Elsewhere you earn 0."
    scoring = "solo"
    worst_return = 0.0
    bots: ClassVar = {"either": "sparring.policies.baselines:TwoModesExpert"}

    def pay(self, actions: Array) -> Array:
        return abs(abs(actions[..., 0]) - GAP) <= _REACH

    def describe(self, state: Array, seat: int) -> str:
        return "The wall is ahead."


@dataclass(config=STRICT)
class Sum(ArrayGame):
    """Each agent sees a number from -10 to 10, and loses its distance from the sum of all. From HAMMER's paper."""

    players: Annotated[int, Field(ge=2, le=1000)] = 2

    rules = "Each player has a secret number from -10 to 10. Guess the sum of all. You lose your distance from it."
    scoring = "solo"

    def __post_init__(self) -> None:
        self.name, self.agents = f"sum(players={self.players})", tuple(f"player_{n}" for n in range(self.players))
        self.box, self.worst_return = Box([-10 * self.players], [10 * self.players]), -20.0 * self.players

    def initial(self, seeds: Seeds) -> Array:
        return 20 * self.uniforms(seeds, self.players) - 10

    def advance(self, states: Array, actions: Array, seeds: Seeds) -> tuple[Array, Array, Array]:
        return states, -abs(actions[..., 0] - states.sum(1, keepdims=True)), np.ones(len(states), bool)

    def features(self, states: Array) -> Array:
        return states[..., None] / 10

    def describe(self, state: Array, seat: int) -> str:
        return f"Your number is {state[seat]:.2f}."
