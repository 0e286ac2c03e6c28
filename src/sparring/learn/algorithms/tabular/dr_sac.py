"""Planning against the worst next states that are near the counted ones."""

from typing import ClassVar

import numpy as np
from pydantic import NonNegativeFloat

from sparring import SparringError, Steps
from sparring.learn import Metrics, configurable
from sparring.learn.algorithms.tabular.base import EpsilonGreedy
from sparring.learn.algorithms.tabular.model import CountedModel, Floats, Outlook


def worst_mean(chance: Floats, value: Floats, radius: float) -> tuple[Floats, Floats]:
    """For each row, the least mean of `value` within this KL divergence of `chance`, and the dual's b."""
    least = np.where(chance > 0, value, np.inf).min(1)
    gap = np.where(chance > 0, value - least[:, None], 0.0)
    b = np.maximum(gap.max(1), 1e-200)
    for power in 10 / 2 ** np.arange(20):  # bisect ln b: the divergence of the tilted chances falls as b grows
        tilted = chance * np.exp(-gap / b[:, None])
        total = tilted.sum(1)
        b = b * np.exp(np.where(-(tilted * gap).sum(1) / total / b - np.log(total) > radius, power, -power))
    dual = -b * (np.log((chance * np.exp(-gap / b[:, None])).sum(1)) + radius)
    return least + np.maximum(dual, 0), b


@configurable
class DRSAC(EpsilonGreedy):
    """Distributionally robust soft values, for a `q-table` that is to hold up if the game's chances change.

        Q = r + gamma * max over b > 0 of (-b * ln E exp(-V(s') / b) - b * radius),  V = alpha * logsumexp(Q / alpha)

    That is the mean of V under the worst distribution of s' within a KL divergence of `radius` from the counted one.
    r is the move's mean reward, which the adversary cannot change. An untried move is worth 0.

    Paper: arXiv:2506.12622.
    Follows: the authors' code for the backup. Ours: counts in place of their VAE, value iteration in place of their
    networks, a search for b, termination as an outcome that is worth 0, and greedy play.

    Attributes:
        radius: How far the chances may be off, in nats. 0 plans in the model as it was counted.
        entropy_coef: alpha. 0 takes the plain maximum.
        plays: False to learn from `data` alone, for which one update is enough.
    """

    data_use: ClassVar = "optional"

    radius: NonNegativeFloat = 0.1
    entropy_coef: NonNegativeFloat = 0.0
    plays: bool = True

    def build(self) -> None:
        data = self.context.data
        if not self.plays and (data is None or self.epsilon != EpsilonGreedy.epsilon):
            raise SparringError("With plays=false, dr-sac needs `data`, and has no use for `epsilon`.")
        self.model = CountedModel(() if data is None else self.moves(data))

    def learn(self, steps: Steps) -> Metrics:
        self.model.add(self.moves(steps) if self.plays else ())
        return self.adopt(*self.model.plan(self.backup, self.policy.q, temperature=self.entropy_coef))

    def backup(self, outlook: Outlook) -> Floats:
        worst = worst_mean(outlook.chance, outlook.value, self.radius)[0] if self.radius else outlook.expected
        return outlook.reward + self.gamma * worst
