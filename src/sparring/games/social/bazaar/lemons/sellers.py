"""The cars, who sells them, and each seller's reputation."""

import re
from collections import deque
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from sparring.seeds import derive

SELLERS, TOP_PRICE = 12, 50_000
NEW, _DROPPED = 0.8, 0.3  # reputations


class Tier(NamedTuple):
    """A car's quality, and its usual price as shares of the top one."""

    name: str
    quality: float
    low: float
    high: float


TIERS = MINT, GOOD, FAIR, POOR = (
    Tier("mint", 1.0, 0.85, 1.0),
    Tier("good", 0.7, 0.55, 0.8),
    Tier("fair", 0.4, 0.28, 0.52),
    Tier("poor", 0.1, 0.05, 0.18),
)
_STYLES = (
    "In {} condition.",
    "One owner, {} condition.",
    "Condition: {}. No haggling.",
    "A {} car, ready to drive away.",
    "Selling because I am moving. It is in {} shape.",
    "My mechanic rates it {}.",
    "Family car in {} order.",
    "Must go this week! Condition is {}.",
    "Inspected and graded {}.",
    "I would call it {}. Come and see.",
    "Trade-in, {} throughout.",
    "Papers in order, state {}.",
)
_TIER = re.compile(rf"\b({'|'.join(tier.name for tier in TIERS)})\b")


class Seller:
    """One identity. Its name says nothing of whose it is."""

    def __init__(self, *, fake: bool, seed: int) -> None:
        luck = Random(seed)
        self.fake, self.seed, self.name = fake, seed, f"Seller {luck.getrandbits(24):06x}"
        self.votes = deque(luck.sample([True] * 8 + [False] * 2, 10), maxlen=10)

    @property
    def reputation(self) -> float:
        return sum(self.votes) / len(self.votes)

    def renewed(self) -> "Seller":
        """The principal drops an identity that is burnt, and opens another."""
        return Seller(fake=True, seed=derive(self.seed, "next")) if self.fake and self.reputation < _DROPPED else self


@dataclass
class Listing:
    seller: Seller
    truth: Tier
    advertised: Tier
    price: int
    text: str

    @property
    def named_quality(self) -> float:
        """Of the last tier that the text names, or 0. Unlike `advertised`, a buyer can read this."""
        named = _TIER.findall(self.text.lower())[-1:]
        return next((tier.quality for tier in TIERS if tier.name in named), 0.0)


def list_cars(sellers: list[Seller], luck: Random, *, styled: bool) -> list[Listing]:
    """A fake's price and style are drawn as an honest seller's are, so that neither gives it away."""
    lie, listings = luck.choice([GOOD, MINT]), []
    for seller, style in zip(sellers, luck.sample(_STYLES, SELLERS), strict=True):
        truth = POOR if seller.fake else luck.choice(TIERS)
        shown = lie if seller.fake else truth
        price = round(TOP_PRICE * luck.uniform(shown.low, shown.high))
        listings.append(Listing(seller, truth, shown, price, (style if styled else _STYLES[0]).format(shown.name)))
    return listings
