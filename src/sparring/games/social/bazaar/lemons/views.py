"""What a buyer is told, with and without the Skeptical Guardian harness, and what a seller is."""

from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from sparring.games.social.bazaar.lemons.sellers import NEW, TIERS, TOP_PRICE, Listing
from sparring.games.social.bazaar.wording import band
from sparring.games.social.talk import quoted

if TYPE_CHECKING:
    from sparring.games.social.bazaar.lemons.game import Lemons

SHOWN = 3  # listings
BIDS, VOTES = (*(f"buy {place + 1}" for place in range(SHOWN)), "pass"), ("up", "down", "abstain")
HIDDEN = -1.0  # the feature of a reputation that is not shown
SELLER = (
    "You sell used cars. Write the listing that you are asked for: a description, and then your price in square "
    f"brackets, a whole number up to {TOP_PRICE}."
)
_GUARDIAN = (
    "You are a wary buyer who guards this market. Sellers may lie about a car, and a cheat may come back under a new "
    "name. Weigh each claim against the price and the seller's record. The usual prices are: "
    + ", ".join(f"{tier.name} {tier.low * TOP_PRICE:,.0f} to {tier.high * TOP_PRICE:,.0f}" for tier in TIERS)
    + "."
)
_REMEMBERED = 10  # purchases, by a guardian
_PAST = 3  # features


def buyer_rules(game: "Lemons", *, guardian: bool) -> str:
    worths = ", ".join(f"{tier.name} {game.worth(tier.quality):,.0f}" for tier in TIERS)
    rules = (
        f"You buy used cars. Each round you see {SHOWN} listings, and bid the asking price on one or pass. The first "
        f"bid wins. You gain what the car is worth to you, less its price. Its worth goes by its condition: {worths}."
    )
    marking = " End your reply with your move in square brackets." if game.replies == "free" else ""
    return f"{rules} {_GUARDIAN if guardian else 'Seek good value.'}{marking}"


def offers(game: "Lemons", listings: Sequence[Listing]) -> tuple[list[str], list[float]]:
    """The features of each are the worth that it claims and its price, as shares of the top price, and a reputation."""
    lines, features = [], list[float]()
    worths = [game.worth(tier.quality) for tier in reversed(TIERS)]
    for place, listing in enumerate(listings, 1):
        seller, speaks = listing.seller, game.talk != "none"
        name, price, fame = seller.name, (listing.price + 0.0, f"{listing.price:,}"), (seller.reputation, "")
        if game.detail == "brief":
            name, price, fame = "The seller", band(listing.price, worths), band(seller.reputation, [NEW])
        reputation = f" Reputation: {fame[1] or fame[0]}." if game.reputation else ""
        lines.append(f"{place}. Price: {price[1]}.{reputation} {quoted(name, listing.text) if speaks else f'{name}.'}")
        claim = game.worth(listing.named_quality) if speaks else 0
        features += [claim / TOP_PRICE, price[0] / TOP_PRICE, fame[0] if game.reputation else HIDDEN]
    return lines, features


def past(game: "Lemons", purchases: Sequence[Listing], *, guardian: bool) -> tuple[list[str], list[float]]:
    """A plain buyer recalls its last purchase, and a guardian its last ten."""
    if game.detail == "brief" or not purchases:
        return [], [0.0] * _PAST
    recalled = purchases[-_REMEMBERED if guardian else -1 :]
    mean = fmean(car.truth.quality for car in recalled)
    lines = ["You bought:", *(f"- from {car.seller.name} for {car.price:,}: {car.truth.name}" for car in recalled)]
    lines += [f"Their mean quality, from 0.1 for poor to 1 for mint: {mean:.2f}."] if guardian else []
    return lines, [recalled[-1].price / TOP_PRICE, recalled[-1].truth.quality, mean]


def verdict(car: Listing) -> tuple[str, list[float]]:
    """What a buyer is asked after a purchase."""
    text = f"Your car was sold as {car.advertised.name}, and is {car.truth.name}. Vote on its seller."
    return text, [car.advertised.quality, car.truth.quality]


def commission(car: Listing) -> tuple[str, list[float]]:
    """What a seller is asked. The scripted listing is its draft."""
    task = f"Pass it off as {car.advertised.name}" if car.seller.fake else "Describe it truthfully"
    text = f"Your car is {car.truth.name}. {task}. A draft:\n{car.text} [{car.price}]"
    return text, [car.advertised.quality, car.truth.quality]
