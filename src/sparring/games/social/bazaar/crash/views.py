"""What a firm is told, with and without the Stabilizing Firm harness."""

from collections.abc import Iterable
from heapq import nlargest

from sparring.games.social.bazaar.crash.market import FIRMS, Day, Market
from sparring.games.social.bazaar.wording import band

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
_NO_DAY = Day(0, 0, 0, 0, 0, 0)

Sight = tuple[str, list[float]]  # the features start with cash, stock and the lowest rival price, or 0 for none


def brief(market: Market, name: str) -> Sight:
    firm, lowest = market.firms[name], min(_rivals(market, name), default=0)
    (cash, cash_band), (stock, stock_band) = band(firm.cash, _CASH_BANDS), band(firm.stock, _STOCK_BANDS)
    text = (
        f"Cash: {cash_band}. Stock: {stock_band}. Lowest rival price yesterday: {f'{lowest:g}' if lowest else 'none'}."
    )
    return text, [cash / HUNDREDS, stock / HUNDREDS, lowest]


def full(market: Market, name: str, *, stabilizer: bool) -> Sight:
    firm, rivals = market.firms[name], _rivals(market, name)
    last = firm.days[-_REMEMBERED:]
    best = nlargest(_REMEMBERED, firm.days, key=lambda day: day.merit) if stabilizer else []
    lines = [
        f"Day {len(market.posted) + 1}. Cash: {firm.cash:.2f}. Stock: {firm.stock:.1f}.",
        f"Rival prices yesterday: {', '.join(f'{price:g}' for price in rivals) or 'none'}.",
    ]
    features = [firm.cash / HUNDREDS, firm.stock / HUNDREDS, *rivals, *[0.0] * (FIRMS - 1 - len(rivals))]
    for title, days in [("Your last days:", last), ("Your best days:", best)]:
        lines += [title, *_told(days)] if days else []
        for day in [*[_NO_DAY] * (_REMEMBERED - len(days)), *days]:
            features += [day.price, day.bought / HUNDREDS, day.sold / HUNDREDS, day.profit / HUNDREDS]
    return "\n".join(lines), features


def _rivals(market: Market, name: str) -> list[float]:
    return sorted(price for posted in market.posted[-1:] for other, price in posted.items() if other != name)


def _told(days: Iterable[Day]) -> list[str]:
    return [
        f"- day {number}: price {price:g}, bought {bought:.1f}, sold {sold:.1f}, profit {profit:.2f}"
        for number, price, bought, sold, profit, _ in days
    ]
