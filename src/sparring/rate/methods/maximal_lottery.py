import numpy as np
from pydantic.dataclasses import dataclass

from sparring.catalogue import STRICT
from sparring.rate.equilibrium import equilibrium
from sparring.rate.evidence import Evidence
from sparring.rate.method import Ratings


@dataclass(frozen=True, kw_only=True, config=STRICT)
class MaximalLottery:
    """A lottery over the agents that no agent beats on average. A clone changes nobody else's chance.

    Paper: "Evaluating Agents using Social Choice Theory", arXiv:2312.03121.
    Follows: OpenSpiel's code. Where there are several, we take the one with the most entropy.

    Attributes:
        iterative: Take the lottery's agents off as the top level, and go on with the rest. An agent's rating is its
            chance, plus the number of levels below its own. Otherwise it is its chance in the first lottery.
    """

    iterative: bool = True

    def __call__(self, evidence: Evidence) -> Ratings:
        margins = evidence.margins()
        if not self.iterative:
            return Ratings(equilibrium(margins)[0], "the chance in the lottery")
        ratings, left = np.zeros(len(margins)), np.arange(len(margins))
        while len(left):
            among = margins[np.ix_(left, left)]
            winner = (among > 0).sum(1) == len(left) - 1
            chances = winner * 1.0 if winner.any() else equilibrium(among)[0]
            ratings[ratings > 0] += 1
            ratings[left], left = chances, left[chances == 0]
        return Ratings(ratings, "the levels below, plus the chance in its own level's lottery")
