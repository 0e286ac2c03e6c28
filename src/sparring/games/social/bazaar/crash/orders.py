"""A firm's move as text."""

import re

from sparring.games.social.bazaar.crash.market import Order
from sparring.games.social.bazaar.wording import answer

_NUMBER = r"(\d{1,9}(?:\.\d{1,20})?)"
_ORDER = re.compile(rf"price *[:=]? *\$?{_NUMBER}[,;]? +buy *[:=]? *{_NUMBER}(?: units?)?\.?")


def write_order(price: float, quantity: float) -> str:
    return f"price {price:g}, buy {quantity:g}"


def read_order(reply: str) -> Order | None:
    found = _ORDER.fullmatch(answer(reply))
    return Order(float(found[1]), float(found[2])) if found and float(found[1]) > 0 else None
