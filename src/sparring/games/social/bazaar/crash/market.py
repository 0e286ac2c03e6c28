"""The firms' books, and the consumers who shop with them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sparring.seeds import derive

FIRMS, CONSUMERS, SHOPPERS = 5, 50, 30
CASH, COST, OVERHEAD = 500.0, 1.0, 2.0
KEPT = 0.95 * 0.95  # of a firm's cash, after the day's tax and the platform's fee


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


@dataclass
class Firm:
    cash: float = CASH
    stock: float = 0.0
    price: float = COST
    alive: bool = True
    days: list[Day] = field(default_factory=list)


class Market:
    """The draws do not depend on what the firms do, so two policies meet the same shoppers.

    Attributes:
        posted: For each day, the prices of the firms that had stock.
        overheads: All that has been paid of them.
    """

    def __init__(self, names: Sequence[str], discovery_limit: int, seed: int) -> None:
        self.firms = {name: Firm() for name in names}
        self.posted: list[dict[str, float]] = []
        self.overheads = 0.0
        self._limit, self._luck = discovery_limit, np.random.default_rng(derive(seed, "market"))
        self.incomes = (40 * self._luck.uniform(1.24, 159.1, CONSUMERS) + self._luck.uniform(50, 200, CONSUMERS)) / 365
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
        self.posted.append(posted := {name: firm.price for name, firm in firms.items() if firm.stock > 0})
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
        shoppers = self._luck.permutation(CONSUMERS)[: self._luck.poisson(SHOPPERS)]
        glances = self._luck.random((len(shoppers), FIRMS))[:, [name in posted for name in self.firms]]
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
