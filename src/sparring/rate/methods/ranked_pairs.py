import numpy as np

from sparring.rate.evidence import Evidence
from sparring.rate.method import Ratings, from_order


class RankedPairs:
    """Lock in head-to-head wins from the widest margin down, and skip any that would close a cycle.

    Equal margins, and agents that nothing orders, go by name.

    Paper: "Evaluating Agents using Social Choice Theory", arXiv:2312.03121.
    Follows: OpenSpiel's code.
    """

    def __call__(self, evidence: Evidence) -> Ratings:
        margins = evidence.margins()
        winners, losers = np.nonzero(margins > 0)
        above = np.eye(len(margins), dtype=bool)  # by any chain of locked wins
        for pair in np.argsort(-margins[winners, losers], kind="stable"):
            winner, loser = winners[pair], losers[pair]
            if not (above[loser, winner] or above[winner, loser]):
                above[above[:, winner]] |= above[loser]
        np.fill_diagonal(above, False)
        order, left, over, under = [], np.ones(len(margins), bool), above.sum(0), above.sum(1)
        while left.any():
            sources = left & (over == 0) & (under > 0)
            order.append(first := int((sources if sources.any() else left).argmax()))
            left[first] = False
            over -= above[first]
        return from_order(order)
