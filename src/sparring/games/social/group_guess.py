"""Group binary search: numbers must add up to a hidden target, with no talk."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from random import Random
from typing import Annotated

from pydantic import Field, PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.core.seeding import derive
from sparring.games.base import Outcome, View

_VERDICTS = {1: "too high", 0: "right", -1: "too low"}


@dataclass(frozen=True, config=STRICT)
class GroupGuess:
    """All name a number at once, and hear only whether the sum is above or below a hidden target.

    Riedl, arXiv:2510.05174. The rules follow the author's code. The wording, the even draw of the target from all sums,
    and the reward of 1 for meeting it are our own. Nobody is told how many play, or what another has named.

    Attributes:
        highest: Each names a whole number from 0 to this.
        rounds: The most tries.
    """

    name = "group-guess"
    scoring = "team"
    players: Annotated[int, Field(ge=2)] = 10
    highest: Annotated[int, Field(ge=1, le=1000)] = 50
    rounds: PositiveInt = 20

    @cached_property
    def agents(self) -> tuple[str, ...]:
        return tuple(f"player_{number}" for number in range(self.players))

    @cached_property
    def numbers(self) -> tuple[str, ...]:
        return tuple(map(str, range(self.highest + 1)))

    @cached_property
    def rules(self) -> str:
        return (
            f"You are one of a group. In each round all name a whole number from 0 to {self.highest}, at once and "
            "without talk. You then hear only whether their sum is too high or too low. All win if it meets a hidden "
            f"target within {self.rounds} rounds."
        )

    @property
    def bots(self) -> dict[str, Callable[[View], str]]:
        return {"bisector": self._bisect}

    def start(self, seed: int) -> "GroupGuessState":
        return GroupGuessState(self, Random(derive(seed, "target")).randint(0, self.players * self.highest))

    def _bisect(self, view: View) -> str:
        """Searches as if all named what it does. Where no number is left between its bounds, it takes one step."""
        low, high, step = 0, self.highest, 0
        for share, verdict in zip(view.features[::2], view.features[1::2], strict=True):
            if verdict:
                step = round(share * self.highest - verdict)
                low, high = (low, min(high, step)) if verdict > 0 else (max(low, step), high)
        return str((low + high) // 2 if low <= high else min(max(step, 0), self.highest))


class GroupGuessState:
    def __init__(self, game: GroupGuess, target: int) -> None:
        self._game, self._target, self._over = game, target, False
        self._past: list[tuple[dict[str, int], int]] = []  # the numbers of each round, and the sign of their error

    @property
    def round(self) -> int:
        return len(self._past)

    def to_act(self) -> Sequence[str]:
        return () if self._over else self._game.agents

    def view(self, agent: str) -> View:
        game, past = self._game, [(numbers[agent], verdict) for numbers, verdict in self._past]
        lines = [f"Round {n}: you named {own}, and the sum was {_VERDICTS[x]}." for n, (own, x) in enumerate(past, 1)]
        features = [x for own, verdict in past for x in (own / game.highest, verdict)]
        return View(
            observation="\n".join(lines) or "This is the first round.",
            actions=game.numbers,
            rules=game.rules,
            features=[*features, *[0.0] * (2 * game.rounds - len(features))],
        )

    def step(self, actions: Mapping[str, str]) -> Outcome:
        numbers = {agent: int(actions[agent]) for agent in self._game.agents}
        error = sum(numbers.values()) - self._target
        self._past.append((numbers, (error > 0) - (error < 0)))
        if error and self.round < self._game.rounds:
            return Outcome()
        self._over, metrics = True, {"rounds_played": self.round, "final_gap": abs(error)}
        return Outcome(rewards=dict.fromkeys(numbers, float(not error)), terminated=True, metrics=metrics)

    def forfeit(self, agents: Collection[str]) -> Outcome:
        self._over = True
        return Outcome(terminated=True)
