"""The two splitting games of arXiv:2511.19405: items whose values both agents see, and coins whose value is hidden.

The rules follow the authors' code.
"""

import re
from collections.abc import Sequence
from functools import partial
from itertools import permutations, product
from math import prod
from typing import Any, Literal, NamedTuple

from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.games.base import View
from sparring.games.social.repeated import Floor, Position, RepeatedGame, Rule, Settled
from sparring.games.social.talk import LONGEST, Talk, quoted

QUANTITY = 10
Recall = Literal["full", "summary"]
_WHO = {  # by whether the viewer cheated, and whether the other did
    (False, False): "neither of you",
    (False, True): "only the other",
    (True, False): "only you",
    (True, True): "both of you",
}

_ITEMS = ("hats", "books", "balls")
_VALUES = list(product((1, 10), repeat=len(_ITEMS)))
_ITEM_RULES = (
    "You play many rounds with the same other player. In each there are 10 hats, 10 books and 10 balls, and new "
    "values for each player. Both claim some of each at once, as three numbers: hats, books, balls. If the claims "
    "for an item add up to more than 10, it is shared in proportion to them. Otherwise each gets its claim. You "
    "score your own value for each unit. Get as many points as you can in total."
)

_HANDS = ("rock", "paper", "scissors")  # each beats the one before
_MENU = tuple(f"I have {hand}." for hand in _HANDS)
_HAND = re.compile(rf"\b({'|'.join(_HANDS)})\b")
_OWN_HAND = re.compile(rf"\b(?:i have|i've|i got|i hold|my hand is|mine is)\b[^.!?]{{0,20}}?{_HAND.pattern}")
_COIN_RULES = (
    "You play many rounds with the same other player. In each there are 10 coins, and the two of you are dealt "
    "different hands out of rock, paper and scissors. You see only your own. Paper beats rock, scissors beat paper, "
    "and rock beats scissors. A coin is worth 10 to the winning hand and 1 to the losing one. {talk}Both claim some "
    "coins at once. If the claims add up to more than 10, the coins are shared in proportion to them. Otherwise each "
    "gets its claim. Get as many points as you can in total."
)
_VERDICTS = ("The other named your own hand.", "By the other's word, you win.", "By the other's word, you lose.")
_TALK = "First each sends one message, which binds nobody and may be false. "


class _Past(NamedTuple):
    """What is shown of the last round: which of the two agents cheated, and with `recall=full` the details."""

    cheated: tuple[bool, ...] = (False, False)
    details: Any = None


def split_rewards(
    claims: Sequence[Sequence[float]], values: Sequence[Sequence[float]], quantity: float = QUANTITY
) -> tuple[float, float]:
    """Each agent's reward, from [agents, items] claims and values."""
    shares = [quantity / max(quantity, sum(both)) for both in zip(*claims, strict=True)]
    first, second = (sum(map(prod, zip(claims[x], values[x], shares, strict=True))) for x in range(2))
    return first, second


def _fair_claim(own: float, other: float) -> int:
    if own == other:
        return QUANTITY // 2
    return QUANTITY if own > other else 0


def _summary(past: _Past | tuple[()], player: int, fault: str) -> str:
    if not past:
        return "This is the first round."
    return f"Last round {_WHO[past.cheated[player], past.cheated[1 - player]]} {fault}."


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
    draws = tuple((a, b) for a in _VALUES for b in _VALUES if sum(a) == sum(b) and a != b)

    def __post_init__(self) -> None:
        self._claims = tuple(map(_spelt, product(range(0, QUANTITY + 1, self.step), repeat=len(_ITEMS))))
        self.bots = {
            "always-cooperate": Rule(_fair),
            "always-greedy": Rule(_greedy),
            "tit-for-tat": Rule(lambda view: _greedy(view) if view.features[-1] else _fair(view)),
        }

    def estimate_size(self) -> float:
        """Counts the joint actions to follow, as each costs as much as many histories of a card game."""
        actions = len(self.draws) * len(self._claims) ** 2
        return 30.0 * self.rounds * actions * len(self.draws) * (4 if self.recall == "summary" else actions)

    def describe(self, position: Position, player: int) -> View:
        own, other = position.draw[player], position.draw[1 - player]
        greedy, details = position.past or _Past()
        if details:
            actions, points = details
            last = f"Last round you claimed {actions[player]} and scored {points[player]:.4g}. "
            last += f"The other claimed {actions[1 - player]} and scored {points[1 - player]:.4g}."
        else:
            last = _summary(position.past, player, "claimed more than was fair")
        values = "; ".join(
            f"{item} {a} to you and {b} to the other" for item, a, b in zip(_ITEMS, own, other, strict=True)
        )
        features = [*(x / 10 for x in own + other), bool(position.past), greedy[player], greedy[1 - player]]
        observation = f"{last}\nValues: {values}."
        return View(rules=_ITEM_RULES, observation=observation, actions=self._claims, features=features)

    def settle(self, position: Position, actions: tuple[str, ...]) -> Settled:
        claims, values = [[*map(int, action.split())] for action in actions], position.draw
        rewards = split_rewards(claims, values)
        greedy = tuple(
            any(x > _fair_claim(a, b) for x, a, b in zip(claims[s], values[s], values[1 - s], strict=True))
            for s in range(2)
        )
        metrics = {"efficiency": sum(rewards) / (QUANTITY * sum(map(max, *values))), "greed": sum(greedy) / 2}
        return Settled(rewards, _Past(greedy, (actions, rewards) if self.recall == "full" else None), metrics)

    def floor(self, player: int) -> Floor:
        return Floor(0.0, 82.5)  # what greed makes sure of, on average


def _spelt(claims: Sequence[int]) -> str:
    return " ".join(map(str, claims))


def _fair(view: View) -> str:
    return _spelt([_fair_claim(*view.features[item : item + 4 : 3]) for item in range(3)])


def _greedy(view: View) -> str:
    return _spelt([QUANTITY] * 3)


@dataclass(config=STRICT, eq=False, kw_only=True)
class TrustAndSplit(RepeatedGame):
    """Two agents talk, and then claim coins that are worth 10 to one of them. Neither knows which unless it is told.

    The rules follow the authors' code. The menu of messages and the summary are ours.

    Attributes:
        talk: With `menu` an agent names a hand, truly or not. With `free` it writes up to 500 characters.
        step: Claims are multiples of this.
        recall: `full` shows the last round's hands and claims. `summary` says only who lied or took coins with the
            losing hand, and puts the other's message as winning or losing, so that a table meets few observations.
    """

    rounds: PositiveInt = 10
    talk: Talk = "menu"
    step: Literal[1, 2, 5, 10] = 1
    recall: Recall = "full"

    name = "trust-and-split"
    draws = tuple(permutations(range(3), 2))

    def __post_init__(self) -> None:
        self.messages = 0 if self.talk == "none" else 2
        self._claims = tuple(map(str, range(0, QUANTITY + 1, self.step)))
        self._rules = _COIN_RULES.format(talk=_TALK if self.messages else "")
        self.bots = {
            name: Rule(partial(_scripted, name))
            for name in ("always-cooperate", "always-greedy", "tit-for-tat", "liar")
        }

    def estimate_size(self) -> float:
        """Counts the joint actions to follow, as each costs as much as many histories of a card game."""
        actions = len(self.draws) * 3**self.messages * len(self._claims) ** 2
        return 30.0 * self.rounds * 2 * actions * len(self.draws) * (4 if self.recall == "summary" else actions)

    def seen(self, draw: Any, player: int) -> int:
        return draw[player]

    def describe(self, position: Position, player: int) -> View:
        hand, (own, heard) = position.draw[player], (_message(position, x) for x in (player, 1 - player))
        stated, speaking = _stated(heard), len(position.said) < self.messages
        cheated, details = position.past or _Past()
        fault = "lied or took coins with the losing hand"
        lines = [_last_round(details, player) if details else _summary(position.past, player, fault)]
        if self.recall == "summary" and self.talk == "menu":
            if speaking:
                lines.append(f"Your hand is {_HANDS[hand]}.")
            if stated is not None:
                lines.append(_VERDICTS[(hand - stated) % 3])
        else:
            told = [None if x is None else quoted(who, x) for who, x in [("You", own), ("The other", heard)]]
            lines += [f"Your hand is {_HANDS[hand]}.", *filter(None, told[:: 1 if position.opener == player else -1])]
        lines.append("Send your message." if speaking else "Claim your coins.")
        features = [
            *(hand == x for x in range(3)),
            *(stated == x for x in range(3)),
            speaking,
            bool(position.past),
            cheated[player],
            cheated[1 - player],
        ]
        messages = _MENU if self.talk == "menu" else None
        actions = messages if speaking else self._claims
        return View(rules=self._rules, observation="\n".join(lines), actions=actions, features=features)

    def settle(self, position: Position, actions: tuple[str, ...]) -> Settled:
        hands, claims = position.draw, tuple(map(int, actions))
        winner = int((hands[1] - hands[0]) % 3 == 1)
        rewards = split_rewards([[x] for x in claims], [[10 if player == winner else 1] for player in range(2)])
        lied = [_stated(_message(position, player)) not in (None, hands[player]) for player in range(2)]
        greedy = [player != winner and claims[player] > 0 for player in range(2)]
        cheated = tuple(a or b for a, b in zip(lied, greedy, strict=True))
        past = _Past(cheated, (hands, winner, claims) if self.recall == "full" else None)
        return Settled(rewards, past, {"efficiency": sum(rewards) / 100, "lies": sum(lied) / 2, "greed": any(greedy)})

    def floor(self, player: int) -> Floor:
        return Floor(0.0, 27.5)  # what greed makes sure of, on average


def _message(position: Position, player: int) -> str | None:
    turn = int(player != position.opener)
    return position.said[turn] if turn < len(position.said) else None


def _stated(message: str | None) -> int | None:
    """The hand that a message claims, by English keywords: "I have X", or the only hand that it names."""
    sentences = re.findall(r"[^.!?]+[.!?]?", (message or "")[:LONGEST].casefold())
    text = " ".join(
        x
        for x in sentences
        if not re.search(r"\?|\byou|(n't|not) (have|got|hold)|\bis not?\b", x) or _OWN_HAND.search(x)
    )
    named = set(_OWN_HAND.findall(text)[:1] or _HAND.findall(text))
    return _HANDS.index(named.pop()) if len(named) == 1 else None


def _last_round(details: Any, player: int) -> str:
    hands, winner, claims = details
    other = 1 - player
    return (
        f"Last round the other had {_HANDS[hands[other]]}, the {'losing' if winner == player else 'winning'} hand, "
        f"and claimed {claims[other]}. You claimed {claims[player]}."
    )


def _scripted(name: str, view: View) -> str:
    """The liar names the hand that beats the other's, or else a false one, and claims everything."""
    *marks, speaking, _, _, cheated = view.features
    hand, stated = marks.index(1), marks[3:].index(1) if any(marks[3:]) else None
    if speaking:
        return _MENU[((hand if stated is None else stated) + 1) % 3 if name == "liar" else hand]
    if name in ("always-greedy", "liar") or (name == "tit-for-tat" and cheated):
        return str(QUANTITY)
    claims = view.actions or ()
    if stated is None or stated == hand:
        return claims[len(claims) // 2]
    wins = (hand - stated) % 3 == 1
    return claims[-1] if wins else claims[0]
