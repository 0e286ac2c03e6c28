"""A small shop, in the spirit of WebShop: three decisions, a reward at the end, and wishes that are held out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Literal, NamedTuple

from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.games.base import AGENT, Outcome, View
from sparring.games.classic.solo import SoloState

_AISLES = {  # each product, and what it is for
    "kitchen": {"cup": "drink from", "knife": "cut with", "pan": "fry in"},
    "clothes": {"hat": "wear on your head", "coat": "keep you warm", "boots": "walk in"},
    "office": {"pen": "write with", "lamp": "give light", "chair": "sit on"},
    "garden": {"hose": "spray water", "shovel": "dig with", "ladder": "climb up"},
}
_USES = {product: use for shelf in _AISLES.values() for product, use in shelf.items()}
_COLOURS = ("red", "blue", "green", "black", "white", "yellow")
_STOCK = {product: (_COLOURS * 3)[start : start + 4] for start, product in enumerate(_USES)}
_RULES = "You are shopping. Pick an aisle, a product and its colour."


class _Trip(NamedTuple):
    """What is wanted, and the picks so far."""

    product: str
    colour: str
    picks: tuple[str, ...] = ()


@dataclass(frozen=True, config=STRICT)
class Shop:
    """Buy what a wish describes: pick one of 4 aisles, one of its 3 products, and one of that product's 4 colours.

    A wish names a use and a colour. The right product pays 1 in that colour and 0.5 in another. There is no way back.

    Attributes:
        split: `test` has 12 wishes, one colour of each product, and `train` has the other 36.
    """

    name = "shop"
    agents = (AGENT,)
    splits = ("train", "test")
    moves = (*_AISLES, *_USES, *_COLOURS)
    split: Literal["train", "test"] = "train"

    @property
    def task_count(self) -> int:
        return len(_wishes(self.split))

    @property
    def task_keys(self) -> list[str]:
        return [self.view(wish).observation for wish in _wishes(self.split)]

    @property
    def bots(self) -> dict[str, Callable[[View], str]]:
        return {"solver": _solve}

    def for_split(self, name: Literal["train", "test"]) -> "Shop":
        return replace(self, split=name)

    def start(self, seed: int) -> SoloState:
        return SoloState(self, _wishes(self.split)[seed % self.task_count], seed)

    def starts(self) -> Iterator[tuple[float, SoloState]]:
        return ((1 / self.task_count, self.start(task)) for task in range(self.task_count))

    def achieved(self, seed: int, actions: Sequence[str]) -> list[int]:
        """The wish that the purchase would have met, if this split has it."""
        return [task for task, wish in enumerate(_wishes(self.split)) if [wish.product, wish.colour] == [*actions[1:]]]

    def view(self, trip: _Trip) -> View:
        match trip.picks:
            case ():
                question, options = "Which aisle?", tuple(_AISLES)
            case (aisle,):
                question, options = f"Which {aisle} product?", tuple(_AISLES[aisle])
            case (_, product, *_):
                question, options = f"Which colour of {product}?", _STOCK[product]
        wish = [name in (trip.product, trip.colour) for name in (*_USES, *_COLOURS)]
        return View(
            observation=f"You want something {trip.colour} to {_USES[trip.product]}. {question}",
            actions=options,
            rules=_RULES,
            features=wish + [action in trip.picks for action in (*_AISLES, *_USES)],
        )

    def outcomes(self, trip: _Trip, action: str) -> Sequence[tuple[float, _Trip, Outcome]]:
        after = trip._replace(picks=(*trip.picks, action))
        if len(after.picks) < 3:
            return [(1.0, after, Outcome())]
        reward = 0.0 if after.picks[1] != trip.product else 1.0 if action == trip.colour else 0.5
        return [(1.0, after, Outcome(rewards={AGENT: reward}, terminated=True))]


@cache
def _wishes(split: str) -> list[_Trip]:
    """The colour that is held out has another place in the list in each aisle, so no place is favoured."""
    return [
        _Trip(product, colour)
        for number, (product, colours) in enumerate(_STOCK.items())
        for place, colour in enumerate(colours)
        if (place == number // 3) == (split == "test")
    ]


def _solve(view: View) -> str:
    words, legal = view.observation, view.actions or ()
    right = [name for aisle, shelf in _AISLES.items() for x in shelf if shelf[x] in words for name in (aisle, x)]
    return next((action for action in legal if action in right or f"something {action} " in words), legal[0])
