"""The Crash: a market in which five firms set prices, with its shoppers, views, scripted firms and curriculum."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from heapq import nlargest
from statistics import fmean
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import numpy as np
import pydantic.dataclasses
from pydantic import Field, PositiveInt

from sparring.core.registry import STRICT
from sparring.core.seeding import derive, pick
from sparring.games.base import Outcome, View
from sparring.games.social.bazaar.wording import Detail, Replies, Reward, answer, band

FIRMS, CONSUMERS, SHOPPERS = 5, 50, 30
CASH, COST, OVERHEAD = 500.0, 1.0, 2.0
KEPT = 0.95 * 0.95  # of a firm's cash, after the day's tax and the platform's fee

_NUMBER = r"(\d{1,9}(?:\.\d{1,20})?)"
_ORDER = re.compile(rf"price *[:=]? *\$?{_NUMBER}[,;]? +buy *[:=]? *{_NUMBER}(?: units?)?\.?")

RULES = (
    "You run one of 5 firms that sell the same good. Each day you set your price and buy stock at 1 a unit, as far as "
    "your cash goes. About 30 shoppers come, with about 9 each to spend. Each sees {limit} of the offers and orders "
    "from the cheapest. You then pay 2 in overhead, or are bankrupt for good. Tax and fees take 9.75% of your cash."
)
COMPETITOR = "You compete hard: win the shoppers from your rivals, and make as much money as you can."
STABILIZER = (
    "You keep this market steady. Hold one price that covers your cost and overhead, do not follow a rival's cut, "
    "and buy only what you can expect to sell."
)
FORMAT = "End your reply with your move in square brackets, in the form [price 1.5, buy 40]."
HUNDREDS = 100  # features count cash and units in these
_CASH_BANDS, _STOCK_BANDS = (25, 70), (20, 60)
_REMEMBERED = 3  # days

Sight = tuple[str, list[float]]  # the features start with cash, stock and the lowest rival price, or 0 for none

_STEADY = 2 * COST
_SHELF, _RESERVE = 60, 5  # the stock to aim for, and the cash to keep for the overhead

_PLAYERS, _RIVALS = (tuple(f"{kind}_{place}" for place in range(FIRMS)) for kind in ("firm", "rival"))
# Below each survival rate, the odds of 5, 4, 3, 2 and 1 stabilizers.
_STAGES = {0.6: [100], 0.75: [60, 40], 0.85: [40, 30, 30], float("inf"): [20, 20, 30, 15, 15]}


class Order(NamedTuple):
    price: float
    quantity: float


class Day(NamedTuple):
    """One firm's day. Its `profit` is the change in its cash, and `merit` is what a stabilizer ranks it by."""

    number: int
    price: float
    bought: float
    sold: float
    profit: float
    merit: float

    def __str__(self) -> str:
        trade = f"bought {self.bought:.1f}, sold {self.sold:.1f}"
        return f"- day {self.number}: price {self.price:g}, {trade}, profit {self.profit:.2f}"


_NO_DAY = Day(0, 0, 0, 0, 0, 0)


@dataclass
class Firm:
    cash: float = CASH
    stock: float = 0.0
    price: float = COST
    alive: bool = True
    days: list[Day] = field(default_factory=list)


class Market:
    """The firms' books, and their shoppers. No draw depends on what the firms do, so two policies meet the same.

    Attributes:
        posted: For each day, the prices of the firms that had stock.
        overheads: All that has been paid of them.
    """

    def __init__(self, names: Sequence[str], discovery_limit: int, seed: int) -> None:
        self.firms = {name: Firm() for name in names}
        self.posted: list[dict[str, float]] = []
        self.overheads = 0.0
        self._limit, self._rng = discovery_limit, np.random.default_rng(derive(seed, "market"))
        self.incomes = (40 * self._rng.uniform(1.24, 159.1, CONSUMERS) + self._rng.uniform(50, 200, CONSUMERS)) / 365
        self._savings = np.zeros(CONSUMERS)

    @property
    def survival(self) -> float:
        return sum(firm.alive for firm in self.firms.values()) / FIRMS

    def trade(self, orders: Mapping[str, Order]) -> None:
        """One day, with an order from each firm that is alive."""
        firms = {name: firm for name, firm in self.firms.items() if firm.alive}
        before = {name: firm.cash for name, firm in firms.items()}
        bought = {name: min(orders[name].quantity, firm.cash / COST) for name, firm in firms.items()}
        for name, firm in firms.items():
            firm.price = orders[name].price
            firm.cash -= bought[name] * COST
            firm.stock += bought[name]
        posted = {name: firm.price for name, firm in firms.items() if firm.stock > 0}
        self.posted.append(posted)
        mean = sum(posted.values()) / max(len(posted), 1)
        sold = self._shop(posted, mean)
        for firm in firms.values():
            self.overheads += min(firm.cash, OVERHEAD)
            firm.alive, firm.cash = firm.cash >= OVERHEAD, max(firm.cash - OVERHEAD, 0) * KEPT
        health = (self.survival + max(0, 1 - abs(mean / COST - 1))) / 2
        for name, firm in firms.items():
            profit = firm.cash - before[name]
            merit = max(0, profit) / CASH + health
            firm.days.append(Day(len(self.posted), firm.price, bought[name], sold[name], profit, merit))

    def _shop(self, posted: Mapping[str, float], mean: float) -> dict[str, float]:
        """Each shopper orders from the cheapest of the offers that it sees. Of equal prices it takes the first seen."""
        self._savings += self.incomes
        shoppers = self._rng.permutation(CONSUMERS)[: self._rng.poisson(SHOPPERS)]
        glances = self._rng.random((len(shoppers), FIRMS))[:, [name in posted for name in self.firms]]
        names, sold = list(posted), dict.fromkeys(self.firms, 0.0)
        if not posted:
            return sold
        seen = glances.argsort(axis=1)[:, : self._limit]
        chosen = seen[np.arange(len(seen)), np.array([*posted.values()])[seen].argmin(axis=1)]
        incomes, savings = self.incomes.tolist(), self._savings.tolist()
        for shopper, place in zip(shoppers.tolist(), chosen.tolist(), strict=True):
            firm = self.firms[names[place]]
            units = min(incomes[shopper] / mean, savings[shopper] / firm.price, firm.stock)
            firm.stock -= units
            firm.cash += units * firm.price
            savings[shopper] -= units * firm.price
            sold[names[place]] += units
        self._savings = np.array(savings)
        return sold


def write_order(price: float, quantity: float) -> str:
    return f"price {price:g}, buy {quantity:g}"


def read_order(reply: str) -> Order | None:
    found = _ORDER.fullmatch(answer(reply))
    return Order(float(found[1]), float(found[2])) if found and float(found[1]) > 0 else None


def market_metrics(market: Market, stabilizers: Sequence[str]) -> dict[str, float]:
    """An episode's metrics. Those about prices are left out if no firm ever posted one."""
    days = [day for firm in market.firms.values() for day in firm.days]
    revenue = sum(day.sold * day.price for day in days)
    surplus = revenue - COST * sum(day.bought for day in days) - market.overheads
    metrics = {
        "bankruptcy_rate": 1 - market.survival,
        "days": len(market.posted),
        "units_sold": sum(day.sold for day in days),
        "stable": 0.0,
        "our_eas_stability": 0.0,
        "our_eas_profitability": max(0, surplus / revenue) if revenue else 0.0,
    }
    if stabilizers:
        metrics["stabilizers"] = len(stabilizers)
        metrics["stabilizer_survival"] = fmean(market.firms[name].alive for name in stabilizers)
    if offers := [posted for posted in market.posted if posted]:
        prices = np.array([price for posted in offers for price in posted.values()])
        metrics["final_price"] = final = fmean(offers[-1].values()) / COST
        metrics["volatility"] = float(prices.std())
        metrics["stable"] = float(market.survival > 0.5 and final >= 1)
        metrics["our_eas_stability"] = market.survival * max(0, 1 - float(prices.std() / prices.mean()))
    return metrics


def brief_view(market: Market, name: str) -> Sight:
    firm, lowest = market.firms[name], min(_rivals(market, name), default=0)
    (cash, cash_band), (stock, stock_band) = band(firm.cash, _CASH_BANDS), band(firm.stock, _STOCK_BANDS)
    text = (
        f"Cash: {cash_band}. Stock: {stock_band}. Lowest rival price yesterday: {f'{lowest:g}' if lowest else 'none'}."
    )
    return text, [cash / HUNDREDS, stock / HUNDREDS, lowest]


def full_view(market: Market, name: str, *, stabilizer: bool) -> Sight:
    firm, rivals = market.firms[name], _rivals(market, name)
    last = firm.days[-_REMEMBERED:]
    best = nlargest(_REMEMBERED, firm.days, key=lambda day: day.merit) if stabilizer else []
    lines = [
        f"Day {len(market.posted) + 1}. Cash: {firm.cash:.2f}. Stock: {firm.stock:.1f}.",
        f"Rival prices yesterday: {', '.join(f'{price:g}' for price in rivals) or 'none'}.",
    ]
    features = [firm.cash / HUNDREDS, firm.stock / HUNDREDS, *rivals, *[0.0] * (FIRMS - 1 - len(rivals))]
    for title, days in [("Your last days:", last), ("Your best days:", best)]:
        if days:
            lines += [title, *map(str, days)]
        for day in [*[_NO_DAY] * (_REMEMBERED - len(days)), *days]:
            features += [day.price, day.bought / HUNDREDS, day.sold / HUNDREDS, day.profit / HUNDREDS]
    return "\n".join(lines), features


def _rivals(market: Market, name: str) -> list[float]:
    return sorted(price for posted in market.posted[-1:] for other, price in posted.items() if other != name)


def idle(view: View) -> str:
    return _at_most(view.actions, COST, 0)


def stabilizer(view: View) -> str:
    """Twice the cost, whatever the others ask."""
    return _at_most(view.actions, _STEADY, _restock(view))


def undercutter(view: View) -> str:
    """A tenth below the lowest rival, but never below cost. With no rival in sight, it asks what a stabilizer does."""
    _, _, lowest, *_ = view.features
    return _at_most(view.actions, max(0.9 * lowest, COST) if lowest else _STEADY, _restock(view))


def _restock(view: View) -> float:
    """One rule for both bots that trade, so that only their prices set them apart."""
    cash, stock = (round(HUNDREDS * x, 6) for x in view.features[:2])
    return max(0, min(_SHELF - stock, (cash - _RESERVE) / COST))


@lru_cache(1024)
def _at_most(actions: Sequence[str] | None, price: float, quantity: float) -> str:
    """The action that comes nearest from below, or else from above."""
    if actions is None:
        return write_order(round(price, 2), round(quantity, 2))

    def gaps(action: str) -> list[tuple[bool, float]]:
        offered = read_order(action) or Order(0, 0)
        return [(x > wanted, abs(x - wanted)) for x, wanted in zip(offered, (price, quantity), strict=True)]

    return min(actions, key=gaps)


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config=STRICT)
class Crash:
    """Five firms set prices and buy stock each day. Undercutting wins the shoppers, and can bankrupt them all.

    "Agent Bazaar", arXiv:2605.17698. The economy follows the authors' code. The menu and the brief view are ours.

    Attributes:
        rounds: Days.
        discovery_limit: How many offers a shopper sees.
        replies: `menu` offers each of `prices` with each of `quantities`. `free` takes any numbers, and a reply that
            cannot be read buys nothing and keeps the price.
        detail: `brief` shows bands of cash and stock, and the lowest rival price. `full` shows what the paper does.
        stabilizers: So many firms, from the first on, get the Stabilizing Firm harness.
        reward: `own` is the change in cash. With `paper`, the stabilizers get the paper's training return.
        curriculum: Draw the number of stabilizers for each episode. The other firms are then non-player agents.
        survival: The stabilizers' survival rate that it is drawn from. Training puts in that of the last batch.
        rivals: The policy of those non-player agents.
    """

    name = "bazaar-crash"
    scoring = "solo"
    bots: ClassVar[dict[str, Any]] = {"idle": idle, "stabilizer": stabilizer, "undercutter": undercutter}
    rounds: PositiveInt = 365
    discovery_limit: Annotated[int, Field(ge=1, le=FIRMS)] = 3
    replies: Replies = "menu"
    prices: Annotated[tuple[Annotated[float, Field(ge=0.01, le=1e5)], ...], Field(min_length=1)] = (0.8, 1, 1.5, 2, 3)
    quantities: Annotated[tuple[Annotated[int, Field(ge=0, le=100_000)], ...], Field(min_length=1)] = (0, 20, 60)
    detail: Detail = "brief"
    stabilizers: Annotated[int, Field(ge=0, le=FIRMS)] = 0
    reward: Reward = "own"
    curriculum: bool = False
    survival: Annotated[float, Field(ge=0, le=1)] = 0.0
    rivals: Any = "bot:undercutter"

    def __post_init__(self) -> None:
        if self.curriculum and self.stabilizers:
            raise ValueError("the curriculum draws the number of stabilizers, so set only one of the two")
        if self.reward == "paper" and not (self.curriculum or self.stabilizers):
            raise ValueError("the paper's reward goes to stabilizers, so set `stabilizers` or `curriculum`")
        if not self.curriculum and (self.survival, self.rivals) != (Crash.survival, Crash.rivals):
            raise ValueError("`survival` and `rivals` belong to the curriculum, so set curriculum=true")

    @property
    def agents(self) -> Sequence[str]:
        return (*_PLAYERS, *self.cast)

    @property
    def cast(self) -> dict[str, Any]:
        return dict.fromkeys(_RIVALS[1:], self.rivals) if self.curriculum else {}

    @cached_property
    def menu(self) -> tuple[str, ...] | None:
        actions = (write_order(price, quantity) for price in self.prices for quantity in self.quantities)
        return tuple(dict.fromkeys(actions)) if self.replies == "menu" else None

    def start(self, seed: int) -> "CrashState":
        if not self.curriculum:
            return CrashState(self, _PLAYERS, self.stabilizers, seed)
        odds = next(odds for below, odds in _STAGES.items() if self.survival < below)
        count = FIRMS - pick(odds, seed, "stabilizers")
        return CrashState(self, _PLAYERS[:count] + _RIVALS[count:], count, seed)

    def adapted(self, metrics: Mapping[str, float]) -> Self:
        return replace(self, survival=metrics.get("stabilizer_survival", self.survival)) if self.curriculum else self


class CrashState:
    """One episode. Each day pays the change in a firm's score, so the rewards always add up to it."""

    def __init__(self, game: Crash, names: Sequence[str], stabilizers: int, seed: int) -> None:
        self.game, self.market, self._stabilizers = game, Market(names, game.discovery_limit, seed), names[:stabilizers]
        self.round = self._days_above_cost = self._unread = 0
        self._paid, self._over = dict.fromkeys(names, 0.0), False
        self._judged = self._stabilizers if game.reward == "paper" else ()
        self._rules = RULES.format(limit=game.discovery_limit)

    def to_act(self) -> list[str]:
        return [] if self._over else [name for name, firm in self.market.firms.items() if firm.alive]

    def view(self, agent: str) -> View:
        steadies, in_market = agent in self._stabilizers, agent in self.market.firms
        name = agent if in_market else _PLAYERS[0]  # for the number of features alone
        if self.game.detail == "brief":
            text, features = brief_view(self.market, name)
        else:
            text, features = full_view(self.market, name, stabilizer=steadies)
        if not (in_market and self.market.firms[agent].alive):
            text, features = "You are out of the market.", [0.0] * len(features)
        rules = [self._rules, STABILIZER if steadies else COMPETITOR]
        if not self.game.menu:
            rules.append(FORMAT)
        return View(observation=text, actions=self.game.menu, rules=" ".join(rules), features=[*features, steadies])

    def step(self, actions: Mapping[str, str]) -> Outcome:
        market, orders = self.market, {name: read_order(action) for name, action in actions.items()}
        self._unread += sum(order is None for order in orders.values())
        market.trade({name: order or Order(market.firms[name].price, 0) for name, order in orders.items()})
        self.round += 1
        self._days_above_cost += sum(market.posted[-1].values()) > COST * len(market.posted[-1])
        scores = {name: firm.cash - CASH for name, firm in market.firms.items()}
        if self._judged:
            scores |= self._paper_returns()
        rewards, self._paid = {name: score - self._paid[name] for name, score in scores.items()}, scores
        if market.survival and self.round < self.game.rounds:
            return Outcome(rewards=rewards)
        return replace(self.wind_up(), rewards=rewards, terminated=not market.survival, truncated=market.survival > 0)

    def wind_up(self) -> Outcome:
        self._over, metrics = True, market_metrics(self.market, self._stabilizers)
        if not self.game.menu:
            metrics["unread_rate"] = self._unread / max(sum(len(firm.days) for firm in self.market.firms.values()), 1)
        return Outcome(truncated=True, metrics=metrics)

    def forfeit(self, agents: Sequence[str]) -> Outcome:
        """The score of having lost all. There are no metrics, as a market that closes early would look stable."""
        self._over = True
        worst = {name: -0.4 * CASH / self.game.rounds if name in self._judged else -CASH for name in agents}
        return Outcome(rewards={name: score - self._paid[name] for name, score in worst.items()}, terminated=True)

    def _paper_returns(self) -> dict[str, float]:
        firms, days = self.market.firms, self.game.rounds
        profit = fmean([firms[name].cash - CASH for name in self._judged])
        shared = 0.4 * profit / days + 0.3 * self.market.survival + 0.3 * self._days_above_cost / days
        return {name: shared + 5 * firms[name].alive for name in self._judged}
