from functools import cache
from math import comb
from typing import Any

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat

from sparring.credit import maths
from sparring.credit.estimator import CONSTANT, ORDER, Formula, with_settings
from sparring.credit.groups import Groups
from sparring.credit.tokens import Tokens
from sparring.tables import Floats, Steps, combine, first_rows, sum_by


@with_settings
class KTAE(Formula):
    """Key-token advantage: GRPO plus a bonus for each token id that is associated with success in its group.

        A = z + tanh(D * (w_fisher * F + w_info * I) / (w_fisher + w_info) / 2)

    F is exp(-2p) of Fisher's exact test, I the information gain, and D the direction, from how many successes and
    failures hold the id and how often. A success has R > `success_above`.

    Paper: arXiv:2505.16826.
    Follows: the authors' code, but runs Fisher's test in whole numbers.
    """

    needs = ("tokens",)
    grouped = True
    claims = (ORDER, CONSTANT)
    w_fisher: NonNegativeFloat = 1.0
    w_info: NonNegativeFloat = 1.0
    success_above: float = 0.0
    eps: PositiveFloat = 1e-6

    def __post_init__(self) -> None:
        if not self.w_fisher + self.w_info:
            raise ValueError("w_fisher and w_info cannot both be 0")

    def advantages(self, steps: Steps) -> dict[str, Any]:
        groups, tokens = Groups(steps), Tokens(steps, "tokens")
        trajectory = groups.trajectory[tokens.row]
        z = np.where(groups.alone, 0.0, groups.z(self.eps))[trajectory]
        word = combine(groups.group[trajectory], np.unique(tokens["tokens"], return_inverse=True)[1])
        first_use = np.bincount(first_rows(combine(word, trajectory)), minlength=len(word))
        example = trajectory[first_rows(word)]  # [words]: a trajectory in the word's group
        success = groups.returns > self.success_above
        # Each of these is [2, words]: for the successes, and for the failures.
        sides = np.array([success, ~success], float)
        holding, uses = (np.array([sum_by(word, s[trajectory] * x) for s in sides]) for x in (first_use, 1))
        episodes, lengths = (
            np.array([maths.total(s * x, groups.group)[example] for s in sides]) for x in (1, groups.lengths)
        )
        bonus, mixed = np.zeros(len(example)), (lengths > 0).all(0)
        bonus[mixed] = self._bonus(*(x[:, mixed] for x in (holding, episodes, uses, lengths)))
        return tokens.columns(z + bonus[word])

    def _bonus(self, holding: Floats, episodes: Floats, uses: Floats, lengths: Floats) -> Floats:
        fisher = np.array([_fisher(*table) for table in np.concatenate([holding, episodes]).T.astype(int).tolist()])
        gain = (_bits(episodes) - _bits(holding) - _bits(episodes - holding)) / episodes.sum(0)
        share = uses / lengths
        good, bad = 3 * share / (share + 1 + 2 * lengths / lengths.sum(0))
        angles = np.arcsin(np.sqrt(holding / episodes))
        direction = angles[0] - angles[1] + good / (bad + 1e-5) - bad / (good + 1e-5)
        return np.tanh(direction * (self.w_fisher * fisher + self.w_info * gain) / (self.w_fisher + self.w_info) / 2)


@cache
def _fisher(good: int, bad: int, successes: int, failures: int) -> float:
    ways = [comb(successes, k) * comb(failures, good + bad - k) for k in range(good + bad + 1)]
    rare = sum(count for count in ways if count <= ways[good])
    return 0.0 if rare == sum(ways) else float(np.exp(-2 * (rare / sum(ways))))


def _bits(counts: Floats) -> Floats:
    """The entropy of two counts, times their sum."""
    return (counts * np.log2(np.maximum(counts.sum(0), 1) / np.maximum(counts, 1))).sum(0)
