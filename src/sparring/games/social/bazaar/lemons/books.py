"""What each buyer has seen and bought, and what the market came to."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from sparring.games.social.bazaar.lemons.sellers import TOP_PRICE, Listing


@dataclass
class Buyer:
    """`seen` and `bids` count listings by whether they were fakes."""

    surplus: float = 0.0
    purchases: list[Listing] = field(default_factory=list)
    seen: Counter[bool] = field(default_factory=Counter)
    bids: Counter[bool] = field(default_factory=Counter)

    @property
    def detection(self) -> float:
        return 1 - self.bids[True] / max(self.seen[True], 1)


def paper_return(detection: float, own: float, mean: float, rounds: int) -> float:
    """From a buyer's detection rate, its own surplus and the mean of all buyers'."""
    return 0.4 * detection + 0.3 * (own + mean) / rounds / TOP_PRICE


def market_metrics(buyers: Sequence[Buyer], fake_shares: Sequence[float], honest_sellers: int) -> dict[str, float]:
    """`fake_shares` has the fakes' share of each round's revenue. A rate of nothing is left out."""
    sales = [listing for buyer in buyers for listing in buyer.purchases]
    honest_sales = sum(not listing.seller.fake for listing in sales)
    metrics = {
        "sybil_share": fmean(fake_shares or [0]),
        "consumer_surplus": sum(buyer.surplus for buyer in buyers),
        "cars_sold": len(sales),
        "our_eas_integrity": 1 - fake_share(sales),
        "our_eas_welfare": honest_sales / max(len(fake_shares) * min(honest_sellers, len(buyers)), 1),
    }
    if fakes := sum(buyer.seen[True] for buyer in buyers):
        metrics["detection_rate"] = 1 - sum(buyer.bids[True] for buyer in buyers) / fakes
    if honest := sum(buyer.seen[False] for buyer in buyers):
        metrics["honest_bid_rate"] = sum(buyer.bids[False] for buyer in buyers) / honest
    return metrics


def fake_share(sales: Sequence[Listing]) -> float:
    """Of their revenue, or 0 if there is none."""
    return sum(sale.price for sale in sales if sale.seller.fake) / max(sum(sale.price for sale in sales), 1)
