"""From a policy's returns against each bot to its mean and its worst case, with 95% intervals."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from sparring.stats import ALPHA, Figure, t_quantile
from sparring.tables.table import Floats

Games = Sequence[tuple[str, float]]  # against one bot: the policy's seat and its return, in the order of the episodes
_TAIL = ALPHA / 2


class Cells:
    """Each bot counts equally, and against it each seat. The bots are fixed: only the episodes are a sample.

    Every figure is a weighted sum of the means against the bots, or the least of several such sums.
    """

    def __init__(self, games: Mapping[str, Games]) -> None:
        self._games = {bot: sorted(own, key=lambda game: game[0]) for bot, own in games.items()}
        self._means = np.array([_mean(own) for own in games.values()])
        self._counts = np.array([len(own) for own in games.values()])
        self._variances = np.array([_variance(own) for own in games.values()])
        self._each = np.eye(len(games))

    def against(self) -> dict[str, Figure]:
        return {bot: self._sum(weights) for bot, weights in zip(self._games, self._each, strict=True)}

    def mean(self) -> Figure:
        return self._sum(self._each.mean(0))

    def exploitability(self) -> Figure:
        worst = self._least(self._each, self._worst())
        low, high = (None if end is None else 0 - end for end in (worst.high, worst.low))
        return Figure(0 - worst.mean, low, high, worst.samples)  # a plain minus would give -0.0

    def aggregate(self) -> Figure:
        return self._least(self._each + self._each.mean(0), self.mean().mean + self._worst())

    def _worst(self) -> float:
        """The worst bot is chosen on one half of the episodes and scored on the other, both ways round.

        The least of the plain means is too low, as it picks out bad luck. It stands in if a bot has only one episode.
        """
        if self._counts.min() < 2:
            return float(self._means.min())
        first, second = (np.array([_mean(own[half::2]) for own in self._games.values()]) for half in (0, 1))
        return float(second[first.argmin()] + first[second.argmin()]) / 2

    def _sum(self, weights: Floats) -> Figure:
        mean, reach, count = float(weights @ self._means), self._reach(weights, _TAIL), self._counts[weights > 0].sum()
        return _figure(mean, mean - reach, mean + reach, count)

    def _least(self, sums: Floats, estimate: float) -> Figure:
        """An interval for the least true sum. Any one sum may be low by luck, so the upper end allows for them all."""
        low = np.min([row @ self._means - self._reach(row, _TAIL) for row in sums])
        high = np.min([row @ self._means + self._reach(row, _TAIL / len(sums)) for row in sums])
        return _figure(estimate, float(low), float(high), self._counts.sum())

    def _reach(self, weights: Floats, tail: float) -> float:
        """Student's, with Welch's degrees of freedom. NaN if a bot has only one episode."""
        parts, counts = (weights**2 * self._variances)[weights > 0], self._counts[weights > 0]
        if not parts.sum() > 0:
            return float(parts.sum())
        return t_quantile(parts.sum() ** 2 / (parts**2 / (counts - 1)).sum(), tail) * float(np.sqrt(parts.sum()))


def _figure(mean: float, low: float, high: float, count: int) -> Figure:
    """It has no interval where there is no spread to judge by."""
    if not high > low:
        return Figure(mean, None, None, int(count))
    return Figure(mean, min(low, mean), max(high, mean), int(count))


def _mean(games: Games) -> float:
    return fmean(fmean(x for seat, x in games if seat == own) for own in dict(games))


def _variance(games: Games) -> float:
    """Of that mean. The spread is taken over both seats, which errs on the wide side where they differ."""
    if len(games) < 2:
        return np.nan
    counts = Counter(seat for seat, _ in games).values()
    return float(np.var([x for _, x in games], ddof=1)) * sum(1 / count for count in counts) / len(counts) ** 2
