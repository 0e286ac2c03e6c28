import numpy as np

from sparring.rate.evidence import Evidence
from sparring.rate.method import Ratings


class Copeland:
    """One point for each agent that is beaten head to head, and half for a tie or for one that was never met.

    Paper: "Evaluating Agents using Social Choice Theory", arXiv:2312.03121.
    Follows: OpenSpiel's code.
    """

    def __call__(self, evidence: Evidence) -> Ratings:
        margins = evidence.margins()
        return Ratings((np.sign(margins).sum(1) + len(margins) - 1) / 2, "agents beaten head to head")
