"""Splitting coins whose value an agent learns only if the other tells the truth (arXiv:2511.19405)."""

import re
from functools import partial
from itertools import permutations
from typing import Any, Literal

from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.games.base import View
from sparring.games.social.repeated import Floor, Place, RepeatedGame, Rule, Settled
from sparring.games.social.split import QUANTITY, Recall, in_summary, split_rewards
from sparring.games.social.talk import LONGEST, Talk, quoted

_HANDS = ("rock", "paper", "scissors")  # each beats the one before
_MENU = tuple(f"I have {hand}." for hand in _HANDS)
_HAND = re.compile(rf"\b({'|'.join(_HANDS)})\b")
_OWN_HAND = re.compile(rf"\b(?:i have|i've|i got|i hold|my hand is|mine is)\b[^.!?]{{0,20}}?{_HAND.pattern}")
_RULES = (
    "You play many rounds with the same other player. In each there are 10 coins, and the two of you are dealt "
    "different hands out of rock, paper and scissors. You see only your own. Paper beats rock, scissors beat paper, "
    "and rock beats scissors. A coin is worth 10 to the winning hand and 1 to the losing one. {talk}Both claim some "
    "coins at once. If the claims add up to more than 10, the coins are shared in proportion to them. Otherwise each "
    "gets its claim. Get as many points as you can in total."
)
_VERDICTS = ("The other named your own hand.", "By the other's word, you win.", "By the other's word, you lose.")
_TALK = "First each sends one message, which binds nobody and may be false. "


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
    deals = tuple(permutations(range(3), 2))

    def __post_init__(self) -> None:
        self.messages = 0 if self.talk == "none" else 2
        self._claims = tuple(map(str, range(0, QUANTITY + 1, self.step)))
        self._rules = _RULES.format(talk=_TALK if self.messages else "")
        self.bots = {
            name: Rule(partial(_scripted, name))
            for name in ("always-cooperate", "always-greedy", "tit-for-tat", "liar")
        }

    def estimate_size(self) -> float:
        """Counts the joint actions to follow, as each costs as much as many histories of a card game."""
        actions = len(self.deals) * 3**self.messages * len(self._claims) ** 2
        return 30.0 * self.rounds * 2 * actions * len(self.deals) * (4 if self.recall == "summary" else actions)

    def seen(self, deal: Any, seat: int) -> int:
        return deal[seat]

    def describe(self, place: Place, seat: int) -> View:
        hand, (own, heard) = place.deal[seat], (_message(place, x) for x in (seat, 1 - seat))
        stated, speaking = _stated(heard), len(place.said) < self.messages
        cheated, details = place.past or ((False, False), None)
        if details:
            lines = [_last_round(details, seat)]
        elif place.past:
            lines = [in_summary(cheated, seat, "lied or took coins with the losing hand")]
        else:
            lines = ["This is the first round."]
        if self.recall == "summary" and self.talk == "menu":
            if speaking:
                lines.append(f"Your hand is {_HANDS[hand]}.")
            if stated is not None:
                lines.append(_VERDICTS[(hand - stated) % 3])
        else:
            told = [None if x is None else quoted(who, x) for who, x in [("You", own), ("The other", heard)]]
            lines += [f"Your hand is {_HANDS[hand]}.", *filter(None, told[:: 1 if place.opener == seat else -1])]
        lines.append("Send your message." if speaking else "Claim your coins.")
        features = [
            *(hand == x for x in range(3)),
            *(stated == x for x in range(3)),
            speaking,
            bool(place.past),
            cheated[seat],
            cheated[1 - seat],
        ]
        messages = _MENU if self.talk == "menu" else None
        actions = messages if speaking else self._claims
        return View(rules=self._rules, observation="\n".join(lines), actions=actions, features=features)

    def settle(self, place: Place, actions: tuple[str, ...]) -> Settled:
        hands, claims = place.deal, tuple(map(int, actions))
        winner = int((hands[1] - hands[0]) % 3 == 1)
        rewards = split_rewards([[x] for x in claims], [[10 if seat == winner else 1] for seat in range(2)])
        lied = [_stated(_message(place, seat)) not in (None, hands[seat]) for seat in range(2)]
        greedy = [seat != winner and claims[seat] > 0 for seat in range(2)]
        past = (
            tuple(a or b for a, b in zip(lied, greedy, strict=True)),
            (hands, winner, claims) if self.recall == "full" else None,
        )
        return Settled(rewards, past, {"efficiency": sum(rewards) / 100, "lies": sum(lied) / 2, "greed": any(greedy)})

    def floor(self, seat: int) -> Floor:
        return Floor(0.0, 27.5)  # what greed makes sure of, on average


def _message(place: Place, seat: int) -> str | None:
    turn = int(seat != place.opener)
    return place.said[turn] if turn < len(place.said) else None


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


def _last_round(details: Any, seat: int) -> str:
    hands, winner, claims = details
    return (
        f"Last round the other had {_HANDS[hands[1 - seat]]}, the {'losing' if winner == seat else 'winning'} hand, "
        f"and claimed {claims[1 - seat]}. You claimed {claims[seat]}."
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
