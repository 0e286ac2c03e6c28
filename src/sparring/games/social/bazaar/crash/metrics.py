"""What a market came to."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from sparring.games.social.bazaar.crash.market import COST, Market


def market_metrics(market: Market, stabilizers: Sequence[str]) -> dict[str, float]:
    """Those about prices are left out if no firm ever posted one."""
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
