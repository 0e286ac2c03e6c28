from collections.abc import Collection
from typing import Literal

import numpy as np
from pydantic import PositiveFloat

from sparring.credit import maths
from sparring.credit.estimator import CONSTANT, SHIFT, Fraction, check_columns, with_settings
from sparring.credit.groups import EpisodeFormula, Groups, Singleton
from sparring.credit.tokens import Tokens, token_counts
from sparring.tables import Floats


@with_settings
class CANON(EpisodeFormula):
    """Conditional advantage: splits a group by length or entropy, and uses each half as a baseline.

        A = mu * (w * R - w' * mean(R of the other half)) + (1 - mu) * (R - mean(R of its own half))

    A half's weight w is `alpha` if it is the longer half, or the one of lower entropy, and otherwise 1. Ties in the
    metric are settled by row order.

    Paper: arXiv:2509.23962.
    Follows: the authors' code, but does not divide by the longest reply.
    """

    metric: Literal["length", "entropy"] = "length"
    mu: Fraction = 1.0
    alpha: PositiveFloat = 1.0
    singleton: Singleton = "zero"

    @property
    def wants(self) -> Collection[str]:
        return ("token_entropies", "entropy") if self.metric == "entropy" else ()

    @property
    def invariances(self) -> Collection[str]:
        return (CONSTANT, SHIFT) if self.alpha == 1 else ()

    def scores(self, groups: Groups) -> Floats:
        metric = groups.lengths if self.metric == "length" else _mean_entropy(groups)
        high = maths.rank(metric, groups.group) >= groups.size // 2
        # Working with centred returns keeps a constant group at exactly 0.
        centred, level = groups.centred, groups.returns - groups.centred
        upper, lower = (groups.mean(centred, half & ~groups.alone) for half in (high, ~high))
        own, other = np.where(high, upper, lower), np.where(high, lower, upper)
        damped = high == (self.metric == "length")
        w_own, w_other = np.where(damped, self.alpha, 1), np.where(damped, 1, self.alpha)
        between = w_own * centred - w_other * other + (w_own - w_other) * level
        return self.mu * between + (1 - self.mu) * (centred - own)


def _mean_entropy(groups: Groups) -> Floats:
    steps = groups.steps
    if "token_entropies" in steps:
        tokens = Tokens(steps, "token_entropies")
        sums = np.bincount(tokens.row, tokens["token_entropies"], len(steps))
    else:
        check_columns(steps, ["entropy"])
        sums = steps["entropy"]
    return groups.total(sums) / np.maximum(groups.total(token_counts(steps, "token_entropies")), 1)
