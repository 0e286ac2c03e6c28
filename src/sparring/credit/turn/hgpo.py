from collections.abc import Iterator

import numpy as np
from pydantic import NonNegativeFloat, NonNegativeInt

from sparring.credit import maths
from sparring.credit.chain import Chain
from sparring.credit.estimator import Formula, Fraction, Scale, pools, with_settings
from sparring.credit.turn.gigpo import episode_term
from sparring.tables import Floats, Steps, combine


@with_settings
class HGPO(Formula):
    """Hierarchy-of-groups advantage: compares steps that share a history, weighting longer matches more.

        a_h = G_t - mean(G over the group's rows with the same last h + 1 observations)
        A_t = the mean of the a_h that are not 0, with weights (h + 2)^alpha

    Paper: arXiv:2602.22817.
    Follows: the authors' code, whose weights are one step above the paper's.

    Attributes:
        gamma: Discount per decision of the agent.
        history: The largest h.
        alpha: How much more the longer matches count.
        scale: With `group`, each term is divided by its std.
        episode_level: Add GiGPO's episode term, with weight 1.
    """

    needs = ("observation",)
    grouped = True
    gamma: Fraction = 0.95
    history: NonNegativeInt = 2
    alpha: NonNegativeFloat = 1.0
    scale: Scale = "group"
    episode_level: bool = False

    def advantages(self, steps: Steps) -> Floats:
        terms, weights = np.zeros(len(steps)), np.zeros(len(steps))
        for weight, term in self._levels(steps):
            counts = np.abs(term) > maths.CONSTANT_RANGE
            terms += weight * term * counts
            weights += weight * counts
        return terms / (weights + 1e-6)

    def _levels(self, steps: Steps) -> Iterator[tuple[float, Floats]]:
        if self.episode_level:
            yield 1, episode_term(steps, self.scale, "rows")
        chain = Chain.of(steps)
        returns = chain.sums(steps["reward"], self.gamma)
        cluster = seen = pools(steps, "observation")
        for depth in range(min(self.history, chain.index.max()) + 1):
            if depth:
                cluster = combine(seen, chain.preceding(cluster + 1))
            term = maths.standardise(returns, cluster, 0) if self.scale == "group" else maths.centre(returns, cluster)
            yield (depth + 2) ** self.alpha, np.where(chain.index >= depth, term, 0.0)
