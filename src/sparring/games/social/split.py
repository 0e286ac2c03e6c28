"""Splitting items whose values both agents see (arXiv:2511.19405). The rules follow the authors' code."""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Literal

from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.games.base import View
from sparring.games.social.repeated import Floor, Place, RepeatedGame, Rule, Settled

QUANTITY = 10
Recall = Literal["full", "summary"]
_ITEMS = ("hats", "books", "balls")
_VALUES = list(product((1, 10), repeat=len(_ITEMS)))
_RULES = (
    "You play many rounds with the same other player. In each there are 10 hats, 10 books and 10 balls, and new "
    "values for each player. Both claim some of each at once, as three numbers: hats, books, balls. If the claims "
    "for an item add up to more than 10, it is shared in proportion to them. Otherwise each gets its claim. You "
    "score your own value for each unit. Get as many points as you can in total."
)


def split_rewards(
    claims: Sequence[Sequence[float]], values: Sequence[Sequence[float]], quantity: float = QUANTITY
) -> tuple[float, float]:
    """Each agent's reward, from [agents, items] claims and values."""
    shares = [quantity / max(quantity, sum(both)) for both in zip(*claims, strict=True)]
    first, second = (sum(map(prod, zip(claims[x], values[x], shares, strict=True))) for x in range(2))
    return first, second


def fair_claim(own: float, other: float) -> int:
    if own == other:
        return QUANTITY // 2
    return QUANTITY if own > other else 0


def in_summary(greedy: Sequence[bool], seat: int, fault: str) -> str:
    """Who went beyond a fair claim in the last round."""
    who = [["neither of you", "only the other"], ["only you", "both of you"]][greedy[seat]][greedy[1 - seat]]
    return f"Last round {who} {fault}."


@dataclass(config=STRICT, eq=False, kw_only=True)
class Split(RepeatedGame):
    """Both agents claim three kinds of item at once, without talk. Each values one kind more than the other does.

    Attributes:
        step: Claims are multiples of this. The paper's 1 gives 1,331 actions.
        recall: `full` shows the last round's claims and scores. `summary` says only who claimed more than was fair,
            so that a table meets few observations.
    """

    rounds: PositiveInt = 10
    step: Literal[1, 5] = 5
    recall: Recall = "full"

    name = "split"
    deals = tuple((a, b) for a in _VALUES for b in _VALUES if sum(a) == sum(b) and a != b)

    def __post_init__(self) -> None:
        self._claims = tuple(map(_spelt, product(range(0, QUANTITY + 1, self.step), repeat=len(_ITEMS))))
        self.bots = {
            "always-cooperate": Rule(_fair),
            "always-greedy": Rule(_greedy),
            "tit-for-tat": Rule(lambda view: _greedy(view) if view.features[-1] else _fair(view)),
        }

    def estimate_size(self) -> float:
        """Counts the joint actions to follow, as each costs as much as many histories of a card game."""
        actions = len(self.deals) * len(self._claims) ** 2
        return 30.0 * self.rounds * actions * len(self.deals) * (4 if self.recall == "summary" else actions)

    def describe(self, place: Place, seat: int) -> View:
        own, other = place.deal[seat], place.deal[1 - seat]
        greedy, details = place.past or ((False, False), None)
        last = "This is the first round." if not place.past else in_summary(greedy, seat, "claimed more than was fair")
        if details:
            (actions, points), you, them = details, seat, 1 - seat
            last = f"Last round you claimed {actions[you]} and scored {points[you]:.4g}. "
            last += f"The other claimed {actions[them]} and scored {points[them]:.4g}."
        values = "; ".join(
            f"{item} {a} to you and {b} to the other" for item, a, b in zip(_ITEMS, own, other, strict=True)
        )
        features = (*(x / 10 for x in own + other), bool(place.past), greedy[seat], greedy[1 - seat])
        return View(rules=_RULES, observation=f"{last}\nValues: {values}.", actions=self._claims, features=[*features])

    def settle(self, place: Place, actions: tuple[str, ...]) -> Settled:
        claims, values = [[*map(int, action.split())] for action in actions], place.deal
        rewards = split_rewards(claims, values)
        greedy = tuple(
            any(x > fair_claim(a, b) for x, a, b in zip(claims[s], values[s], values[1 - s], strict=True))
            for s in range(2)
        )
        figures = {"efficiency": sum(rewards) / (QUANTITY * sum(map(max, *values))), "greed": sum(greedy) / 2}
        return Settled(rewards, (greedy, (actions, rewards) if self.recall == "full" else None), figures)

    def floor(self, seat: int) -> Floor:
        return Floor(0.0, 82.5)  # what greed makes sure of, on average


def _spelt(claims: Sequence[int]) -> str:
    return " ".join(map(str, claims))


def _fair(view: View) -> str:
    return _spelt([fair_claim(*view.features[item : item + 4 : 3]) for item in range(3)])


def _greedy(view: View) -> str:
    return _spelt([QUANTITY] * 3)
