from typing import Literal

import numpy as np

from sparring.credit import maths
from sparring.credit.estimator import CONSTANT, ORDER, Fraction, with_settings
from sparring.credit.groups import EpisodeFormula, Groups
from sparring.tables import Floats, combine


@with_settings
class Staged(EpisodeFormula):
    """Prefix-conditioned baseline, for groups whose rollouts start from different prefixes of a search tree.

        a = R - alpha * V(prefix),  A = a - mean(a)

    V is the share of successes (R > `success_above`) among the group's episodes with that `prefix`. If `baseline` is
    `optimistic` it is 1 when any succeeded, and if `pessimistic` when all did. In training the game gives `prefix`.
    A group shares its seed, so a non-player agent of the game should choose it.

    Paper: "Tree-OPO", arXiv:2509.09284.
    Follows: a summary of the paper.
    """

    needs = ("prefix",)
    claims = (ORDER, CONSTANT)
    alpha: Fraction = 0.5
    baseline: Literal["expectation", "optimistic", "pessimistic"] = "expectation"
    success_above: float = 0.0

    def scores(self, groups: Groups) -> Floats:
        success = groups.succeeded(self.success_above).astype(float)
        rate = maths.mean(success, combine(groups.group, groups.first_named("prefix")))
        value = {"expectation": rate, "optimistic": np.ceil(rate), "pessimistic": np.floor(rate)}[self.baseline]
        return maths.centre(groups.returns - self.alpha * value, groups.group)
