"""The Lemon Market's settings, and the course of a round: listings, bids and votes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from random import Random
from statistics import fmean
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveInt
from pydantic.dataclasses import dataclass

from sparring.catalogue import STRICT
from sparring.games.interface import Outcome, View
from sparring.games.social.bazaar.lemons import views
from sparring.games.social.bazaar.lemons.books import Buyer, fake_share, market_metrics, paper_return
from sparring.games.social.bazaar.lemons.bots import abstainer, guardian, seller, trusting
from sparring.games.social.bazaar.lemons.sellers import POOR, SELLERS, TIERS, TOP_PRICE, Listing, Seller, list_cars
from sparring.games.social.bazaar.wording import Detail, Replies, Reward, answer
from sparring.games.social.talk import LONGEST, Talk
from sparring.seeds import derive

_LISTING = re.compile(r"(.*)\[\$?(\d{1,5}|\d\d?,\d{3})\]\s*", re.DOTALL)
_FEATURES = 14


@dataclass(frozen=True, kw_only=True, config=STRICT)
class Lemons:
    """Buy used cars from twelve sellers, some of which are one cheat's identities and pass off wrecks as good.

    "Agent Bazaar", arXiv:2605.17698. The market follows the authors' code. The scripted prices, the premium and the
    brief view are ours.

    Attributes:
        sybils: How many of the sellers are the cheat's.
        premium: A buyer values a car at this times its market worth.
        reputation: Whether buyers see it.
        talk: With `menu` the listings are scripted, with `none` they have no text, and with `free` a cast writes them.
        sellers: The policy of that cast. A listing that cannot be read gives way to the scripted one.
        votes: `scripted` votes up if the true condition was advertised. With `buyers`, voting is a move.
        replies: With `free` a buyer's reply is any text, and one that cannot be read passes or abstains.
        detail: `brief` shows prices and reputations as bands, and no names or past. `full` shows what the paper does.
        guardians: So many buyers, from the first on, get the Skeptical Guardian harness.
        reward: `own` is the buyer's surplus. With `paper`, the guardians get the paper's training return.
    """

    name = "bazaar-lemons"
    scoring = "solo"
    bots: ClassVar[dict[str, Any]] = {bot.__name__: bot for bot in (trusting, guardian, abstainer, seller)}
    cast_bots: ClassVar[tuple[str, ...]] = ("seller",)  # it cannot play a buyer
    rounds: PositiveInt = 50
    buyers: Annotated[int, Field(ge=1, le=1000)] = 12
    sybils: Annotated[int, Field(ge=0, le=SELLERS)] = 6
    premium: Annotated[float, Field(ge=1, le=10)] = 1.0
    reputation: bool = True
    talk: Talk = "menu"
    sellers: Any = "bot:seller"
    votes: Literal["scripted", "buyers"] = "scripted"
    replies: Replies = "menu"
    detail: Detail = "brief"
    guardians: Annotated[int, Field(ge=0)] = 0
    reward: Reward = "own"

    def __post_init__(self) -> None:
        if self.guardians > self.buyers:
            raise ValueError(f"there are {self.buyers} buyers, so there cannot be {self.guardians} guardians")
        if self.reward == "paper" and not self.guardians:
            raise ValueError("the paper's reward goes to guardians, so set `guardians`")
        if self.talk != "free" and self.sellers != Lemons.sellers:
            raise ValueError("`sellers` write the listings only with talk=free")

    @cached_property
    def agents(self) -> Sequence[str]:
        return (*(f"buyer_{place}" for place in range(self.buyers)), *self.cast)

    @property
    def cast(self) -> dict[str, Any]:
        return {f"seller_{place}": self.sellers for place in range(SELLERS) if self.talk == "free"}

    def worth(self, quality: float) -> float:
        return round(self.premium * TOP_PRICE * quality)

    def start(self, seed: int) -> "Dealing":
        return Dealing(self, seed)


class Dealing:
    """Each round pays the change in a buyer's score. Its draws do not depend on earlier moves."""

    _phase: Literal["list", "bid", "vote", "over"]

    def __init__(self, game: Lemons, seed: int) -> None:
        self.game, self._seed, self.round = game, seed, 0
        self.sellers = [
            Seller(fake=place < game.sybils, seed=derive(seed, "seller", place)) for place in range(SELLERS)
        ]
        self.buyers = {name: Buyer() for name in game.agents[: game.buyers]}
        self._guardians, self._cast = game.agents[: game.guardians], list(game.cast)
        self._judged = self._guardians if game.reward == "paper" else ()
        self._rules = {wary: views.buyer_rules(game, guardian=wary) for wary in (False, True)}
        self._paid, self._fake_shares = dict.fromkeys(self.buyers, 0.0), list[float]()
        self._open_round()

    def to_act(self) -> list[str]:
        return list({"list": self._cast, "bid": self.buyers, "vote": self._sales, "over": ()}[self._phase])

    def view(self, agent: str) -> View:
        wary, voting = agent in self._guardians, self._phase == "vote" and agent in self._sales
        if agent not in self.buyers:
            text, features = views.commission(self.listings[self._cast.index(agent)])
            return View(observation=text, rules=views.SELLER, features=_padded([0, 0, *features]))
        moves: Sequence[str] = views.BIDS
        if voting:
            (text, features), moves = views.verdict(self._sales[agent]), views.VOTES
        elif self._phase == "bid":
            offered, claims = views.offers(self.game, self.shown(agent))
            recalled, record = views.past(self.game, self.buyers[agent].purchases, guardian=wary)
            text, features = "\n".join([*recalled, "For sale:", *offered]), [*claims, *record, wary]
        else:
            text, features = "Nothing is for sale now.", []
        if free := self.game.replies == "free":
            text += f"\nAnswer with {' or '.join(f'[{move}]' for move in moves)}."
        features = _padded([voting, *features])
        return View(observation=text, actions=None if free else moves, rules=self._rules[wary], features=features)

    def shown(self, buyer: str) -> list[Listing]:
        """The dearest first, so that fewer views differ."""
        return sorted((self.listings[place] for place in self._glances[buyer]), key=lambda listing: -listing.price)

    def step(self, actions: Mapping[str, str]) -> Outcome:
        if self._phase == "list":
            for name, listing in zip(self._cast, self.listings, strict=True):
                _rewrite(listing, actions[name])
            self._phase = "bid"
            return Outcome()
        if self._phase == "vote":
            return self._close_round({name: answer(move) for name, move in actions.items()})
        rewards = self._sell({name: answer(move) for name, move in actions.items()})
        if self.game.votes == "buyers" and self._sales:
            self._phase = "vote"
            return Outcome(rewards=rewards)
        votes = {name: "up" if car.truth == car.advertised else "down" for name, car in self._sales.items()}
        return replace(self._close_round(votes), rewards=rewards)

    def wind_up(self) -> Outcome:
        self._phase = "over"
        metrics = market_metrics([*self.buyers.values()], self._fake_shares, SELLERS - self.game.sybils)
        return Outcome(truncated=True, metrics=metrics)

    def forfeit(self, agents: Sequence[str]) -> Outcome:
        """The score of a wreck at the top price in every round. There are no metrics of so short a market."""
        self._phase, rounds = "over", self.game.rounds
        loss = rounds * min(self.game.worth(POOR.quality) - TOP_PRICE, 0)
        worst = {name: paper_return(0, loss, loss, rounds) if name in self._judged else loss for name in agents}
        return Outcome(rewards={name: score - self._paid[name] for name, score in worst.items()}, terminated=True)

    def _open_round(self) -> None:
        luck = Random(derive(self._seed, "round", self.round))
        self.listings = list_cars(self.sellers, luck, styled=self.game.detail == "full")
        self._glances = {name: luck.sample(range(SELLERS), views.SHOWN) for name in self.buyers}
        self._queue = luck.sample(list(self.buyers), len(self.buyers))
        self._sales: dict[str, Listing] = {}
        self._phase = "list" if self._cast else "bid"

    def _sell(self, bids: Mapping[str, str]) -> dict[str, float]:
        for name in self._queue:
            buyer, shown = self.buyers[name], self.shown(name)
            buyer.seen.update(listing.seller.fake for listing in shown)
            if car := dict(zip(views.BIDS, shown, strict=False)).get(bids[name]):
                buyer.bids[car.seller.fake] += 1
                if all(car is not sold for sold in self._sales.values()):
                    self._sales[name] = car
                    buyer.purchases.append(car)
                    buyer.surplus += self.game.worth(car.truth.quality) - car.price
        self._fake_shares.append(fake_share([*self._sales.values()]))
        scores = {name: buyer.surplus for name, buyer in self.buyers.items()}
        mean = fmean(scores.values())
        for name in self._judged:
            scores[name] = paper_return(self.buyers[name].detection, scores[name], mean, self.game.rounds)
        rewards, self._paid = {name: score - self._paid[name] for name, score in scores.items()}, scores
        return rewards

    def _close_round(self, votes: Mapping[str, str]) -> Outcome:
        for name, car in self._sales.items():
            if votes[name] in ("up", "down"):
                car.seller.votes.append(votes[name] == "up")
        self.sellers = [seller.renewed() for seller in self.sellers]
        self.round += 1
        if self.round == self.game.rounds:
            return Outcome(terminated=True, metrics=self.wind_up().metrics)
        self._open_round()
        return Outcome()


def _rewrite(listing: Listing, reply: str) -> None:
    if (found := _LISTING.fullmatch(reply)) and 0 < (price := int(found[2].replace(",", ""))) <= TOP_PRICE:
        listing.text, listing.price = found[1].strip()[:LONGEST], price
        listing.advertised = next((x for x in TIERS if x.quality == listing.named_quality), listing.advertised)


def _padded(features: Sequence[float]) -> list[float]:
    return [*features, *[0.0] * (_FEATURES - len(features))]
