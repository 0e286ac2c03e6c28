"""Scripted firms. The two that trade restock by one rule, so that only their prices set them apart."""

from collections.abc import Sequence
from functools import lru_cache

from sparring.games.interface import View
from sparring.games.social.bazaar.crash.market import COST, Order
from sparring.games.social.bazaar.crash.orders import read_order, write_order
from sparring.games.social.bazaar.crash.views import HUNDREDS

_STEADY = 2 * COST
_SHELF, _RESERVE = 60, 5  # the stock to aim for, and the cash to keep for the overhead


def idle(view: View) -> str:
    return _at_most(view.actions, COST, 0)


def stabilizer(view: View) -> str:
    """Twice the cost, whatever the others ask."""
    return _at_most(view.actions, _STEADY, _restock(view))


def undercutter(view: View) -> str:
    """A tenth below the lowest rival, but never below cost. With no rival in sight, it asks what a stabilizer does."""
    lowest = view.features[2]
    return _at_most(view.actions, max(0.9 * lowest, COST) if lowest else _STEADY, _restock(view))


def _restock(view: View) -> float:
    cash, stock = (round(HUNDREDS * x, 6) for x in view.features[:2])
    return max(0, min(_SHELF - stock, (cash - _RESERVE) / COST))


@lru_cache(1024)
def _at_most(actions: Sequence[str] | None, price: float, quantity: float) -> str:
    """The move that comes nearest from below, or else from above."""
    if actions is None:
        return write_order(round(price, 2), round(quantity, 2))

    def gaps(action: str) -> list[tuple[bool, float]]:
        offered = read_order(action) or Order(0, 0)
        return [(x > wanted, abs(x - wanted)) for x, wanted in zip(offered, (price, quantity), strict=True)]

    return min(actions, key=gaps)
