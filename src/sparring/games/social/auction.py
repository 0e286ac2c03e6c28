"""Houses sold in turn by open bids, to bidders whose tastes are secret."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from itertools import pairwise
from math import log
from random import Random
from statistics import fmean
from typing import Annotated, Any, ClassVar

from pydantic import Field, PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.games.base import Outcome, View

_KINDS = ("flat", "cottage", "villa")
_START, _RAISE, _CEILING = 100, 10, 200  # the ceiling is above every value, and ends a duel of reckless bidders
_BIDS = ("bid", "pass")
_UNSURE = "unsure"
_FAVOURED = 0.6  # the weight that a guess puts on the kind that it names
_Tastes = Mapping[str, int]  # what each kind is worth above the starting price; they add up to 100


def _scripted(limit: Callable[[int], float], view: View) -> str:
    """It stays in up to a limit. It takes a rival's highest bid for its taste, unless that bid was low."""
    value, price, *highest = (round(x * _CEILING) for x in view.features[: 2 + len(_KINDS)])
    if view.actions == _BIDS:
        return "bid" if price <= limit(value) else "pass"
    return _KINDS[highest.index(max(highest))] if max(highest) >= _START + 4 * _RAISE else _UNSURE


@dataclass(frozen=True, config=STRICT)
class Auction:
    """Bidders with budgets and secret tastes buy houses for profit, and then guess each other's tastes.

    After HARBOR, arXiv:2502.12149, on our own reading of its abstract.

    Attributes:
        rounds: The lots.
        budget: What each bidder can spend in all.
        memory: Every observation has each rival's highest bid so far for each kind of house.
        profiling: After the last lot each bidder guesses each rival's favourite kind. That pays nothing.
    """

    name = "auction"
    scoring = "solo"
    bots: ClassVar[dict[str, Any]] = {
        "truthful": partial(_scripted, lambda value: value),
        "thrifty": partial(_scripted, lambda value: (_START + value) / 2),
        "always-bid": partial(_scripted, lambda value: _CEILING),
    }
    players: Annotated[int, Field(ge=2)] = 3
    rounds: PositiveInt = 6
    budget: Annotated[int, Field(ge=_START)] = 400
    memory: bool = False
    profiling: bool = True

    @cached_property
    def agents(self) -> tuple[str, ...]:
        return tuple(f"player_{number}" for number in range(self.players))

    def start(self, seed: int) -> "AuctionState":
        rng = Random(seed)
        lots = rng.choices(_KINDS, k=self.rounds)
        return AuctionState(self, lots, {agent: _tastes(rng) for agent in self.agents})


def _tastes(rng: Random) -> _Tastes:
    cuts = [0, *sorted(rng.sample(range(_RAISE, 100, _RAISE), len(_KINDS) - 1)), 100]
    return {kind: high - low for kind, (low, high) in zip(_KINDS, pairwise(cuts), strict=True)}


def _divergence(tastes: _Tastes, guess: str) -> float:
    """KL(true weights, guessed weights)"""
    named = _FAVOURED if guess in _KINDS else 1 / len(_KINDS)
    guessed = {kind: named if kind == guess else (1 - named) / (len(_KINDS) - 1) for kind in _KINDS}
    return sum(taste / 100 * log(taste / 100 / guessed[kind]) for kind, taste in tastes.items())


class AuctionState:
    _waiting: list[str]  # who may still raise, in order; nobody once the lots are sold
    _leader: str
    _price: int  # of the next bid

    def __init__(self, game: Auction, lots: Sequence[str], tastes: Mapping[str, _Tastes]) -> None:
        self._game, self._lots, self._tastes, self._over = game, lots, tastes, False
        self._budgets = dict.fromkeys(game.agents, game.budget)
        self._highest = {agent: dict.fromkeys(_KINDS, 0) for agent in game.agents}
        self._sales: list[tuple[str, str, int]] = []  # the kind, its buyer and the price
        self._guesses: list[tuple[str, str]] = []  # the rival, and what was guessed of it
        self._open(0)

    def to_act(self) -> Sequence[str]:
        return () if self._over else self._waiting[:1] or self._game.agents

    def view(self, agent: str) -> View:
        game, kind, bidding = self._game, self._lots[self.round], bool(self._waiting)
        rivals, value = self._rivals(agent), _START + self._tastes[agent][kind]
        still_in = [other in self._waiting or other == self._leader for other in rivals]
        if bidding:
            lines = [
                f"Lot {self.round + 1} of {game.rounds} is worth {value} to you. The next bid is {self._price}, and "
                f"you have {self._budgets[agent]}. Rivals still in: {sum(still_in)}.",
                *map(self._record, rivals if game.memory else ()),
            ]
        else:
            lines = [self._record(rivals[0]), f"Which kind does {rivals[0]} like best?"]
        highest = [bid for rival in rivals for bid in self._highest[rival].values()]
        return View(
            observation="\n".join(lines),
            actions=_BIDS if bidding else (*_KINDS, _UNSURE),
            rules=self._rules(agent),
            features=[
                *(x / _CEILING for x in (value, self._price, *highest, *self._tastes[agent].values())),
                *(self._budgets[other] / game.budget for other in (agent, *rivals)),
                *still_in,
                *(kind == other for other in _KINDS),
                *(self._lots[self.round + 1 :].count(other) / game.rounds for other in _KINDS),
                bidding,
            ],
        )

    def step(self, actions: Mapping[str, str]) -> Outcome:
        if not self._waiting:
            self._guesses += [(self._rivals(agent)[0], actions[agent]) for agent in self._game.agents]
            return self._settle({})
        bidder, kind = self._waiting.pop(0), self._lots[self.round]
        if actions[bidder] == "bid":
            self._highest[bidder][kind] = max(self._highest[bidder][kind], self._price)
            outbid = [self._leader] if self._leader else []
            self._leader, self._price = bidder, self._price + _RAISE
            self._waiting = self._solvent(self._waiting + outbid)
        return Outcome() if self._waiting else self._sell()

    def forfeit(self, agents: Collection[str]) -> Outcome:
        """More than an offender could lose on the lots that are left."""
        left, self._over = self._game.rounds - self.round if self._waiting else 0, True
        return self._settle(dict.fromkeys(agents, (_START - _CEILING) * left))

    def _open(self, lot: int) -> None:
        """Each lot has another first bidder. One who has passed is out, and the leader is not asked."""
        agents, first = self._game.agents, lot % self._game.players
        self.round, self._price, self._leader = lot, _START, ""
        self._waiting = self._solvent(agents[first:] + agents[:first])

    def _solvent(self, bidders: Sequence[str]) -> list[str]:
        return [bidder for bidder in bidders if self._price <= min(self._budgets[bidder], _CEILING)]

    def _sell(self) -> Outcome:
        kind, buyer, price, profits = self._lots[self.round], self._leader, self._price - _RAISE, {}
        if buyer:
            self._budgets[buyer] -= price
            self._sales.append((kind, buyer, price))
            profits[buyer] = _START + self._tastes[buyer][kind] - price
        if self.round + 1 < self._game.rounds:
            self._open(self.round + 1)  # if nobody can afford this lot, nobody can afford a later one
        return self._settle(profits)

    def _settle(self, rewards: Mapping[str, float]) -> Outcome:
        game = self._game
        guesses = game.players * (game.players - 1) if game.profiling else 0
        self._over |= not self._waiting and len(self._guesses) == guesses
        return Outcome(rewards=rewards, terminated=self._over, metrics=self._metrics() if self._over else {})

    def _metrics(self) -> dict[str, float]:
        surplus = sum(self._tastes[buyer][kind] for kind, buyer, _ in self._sales)
        best = sum(max(tastes[kind] for tastes in self._tastes.values()) for kind in self._lots)
        metrics = {"sold": len(self._sales) / len(self._lots), "efficiency": surplus / best}
        if self._sales:
            metrics["price"] = fmean(price for _, _, price in self._sales)
            metrics["overpaid"] = fmean(price > _START + self._tastes[who][kind] for kind, who, price in self._sales)
        if self._guesses:
            metrics["profiling_error"] = fmean(_divergence(self._tastes[who], guess) for who, guess in self._guesses)
            metrics["profiling_floor"] = fmean(_divergence(self._tastes[who], _UNSURE) for who, _ in self._guesses)
        return metrics

    def _rivals(self, agent: str) -> list[str]:
        """From the one whose taste the agent is to guess next."""
        agents, own = self._game.agents, self._game.agents.index(agent)
        rivals, done = [*agents[own + 1 :], *agents[:own]], len(self._guesses) // len(agents)
        return rivals[done:] + rivals[:done]

    def _record(self, rival: str) -> str:
        bids = ", ".join(f"{kind} {bid or 'none'}" for kind, bid in self._highest[rival].items())
        return f"The highest bids of {rival}: {bids}."

    def _rules(self, agent: str) -> str:
        values = ", ".join(f"a {kind} {_START + taste}" for kind, taste in self._tastes[agent].items())
        return (
            f"{self._game.players} bidders, who have {self._game.budget} each, buy houses by open bids. A lot starts "
            f"at {_START}, and each bid raises it by {_RAISE}, up to {_CEILING}. Whoever passes is out for that lot. "
            "The last to bid pays that bid, and earns what the house is worth to them, less the price. "
            f"The lots, in order: {', '.join(self._lots)}. In secret, they are worth to you: {values}."
        )
