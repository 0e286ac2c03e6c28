import numpy as np

from sparring.rate.evidence import Evidence
from sparring.rate.method import Ratings


class Borda:
    """One point for each agent that is placed lower in each vote.

    Paper: "Evaluating Agents using Social Choice Theory", arXiv:2312.03121.
    Follows: OpenSpiel's code. A tie gives each side half a point, which is our own rule in every voting method.
    """

    def __call__(self, evidence: Evidence) -> Ratings:
        wins = evidence.matches.wins
        uneven = np.ptp(wins.sum(0) + wins.sum(1)) > 1e-6
        note = "Some agents were compared more often than others, and Borda's count rewards that."
        return Ratings(wins.sum(1), "Borda points", notes=[note] if uneven else [])
