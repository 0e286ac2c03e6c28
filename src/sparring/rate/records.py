"""Each pair's record: wins, draws, losses, and a confidence interval for the share of the points.

The interval is that of `stats.mean_of`, for all pairs at once and for tasks of unequal size. The games of one task or
seed are one unit of evidence, and missing results are allowed for at their worst and best.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from sparring.rate.data import Evidence, Matches, by_sign, distinct
from sparring.rate.findings import Records
from sparring.stats import ALPHA, wilson_ends
from sparring.tables.table import Floats, Ints, sum_by

MAX_PAIRS = 50_000
_NO_SPREAD = 1e-12


def records_of(evidence: Evidence, order: Ints, max_pairs: int) -> Records:
    """The records among as many of the first agents in `order` as have at most `max_pairs` pairs that met."""
    if not evidence.pairable:
        return Records(agents=0, first=[], second=[], figures={})
    place, pairs = np.argsort(order), evidence.matches.pairs
    keys = np.unique(_keys(place[pairs.a], place[pairs.b], len(place)))
    agents = int(keys[max_pairs] // len(place)) if len(keys) > max_pairs else len(place)
    keys = keys[keys < agents * len(place)]
    second, first = np.divmod(keys, len(place))
    if evidence.payoff is not None:  # what one gets need not be what the other loses
        first, second = np.r_[first, second], np.r_[second, first]
        payoffs = evidence.payoff[order[first], order[second]]
        known = ~np.isnan(payoffs)
        first, second, figures = first[known], second[known], {"score": payoffs[known]}
    else:
        figures = _figures(evidence, place, keys)
    listed = {name: np.where(np.isnan(values), None, values).tolist() for name, values in figures.items()}  # type: ignore[call-overload]
    return Records(agents=agents, first=first.tolist(), second=second.tolist(), figures=listed)


def _keys(a: Ints, b: Ints, size: int) -> Ints:
    """A number for each pair of places, such that the pairs among the first agents come first."""
    return np.maximum(a, b) * size + np.minimum(a, b)


def _figures(evidence: Evidence, place: Ints, keys: Ints) -> dict[str, Floats]:
    matches = evidence.matches
    counted = matches.count if matches.outcome is None else matches.count[~np.isnan(matches.outcome)]
    weighted = bool((counted % 1).any())  # a count that is no whole number is one game's weight
    games = _Games(matches, place, keys, weighted=weighted)
    score, low, high = games.shares()
    for completed in _extremes(evidence):
        other = _Games(completed.matches, place, keys, weighted=weighted).shares()
        low, high = np.fmin(low, np.fmin(other.low, other.mean)), np.fmax(high, np.fmax(other.high, other.mean))
    no_interval = ~(high - low > _NO_SPREAD)
    low, high = (np.where(no_interval, np.nan, end) for end in (np.minimum(low, score), np.maximum(high, score)))
    return {"score": score, "low": low, "high": high} | games.counts()


def _extremes(evidence: Evidence) -> Iterator[Evidence]:
    """Fillings of the missing results. Each pair's worst and best are among them, as two numbers differ in a bit."""
    if evidence.completed:
        agents = np.arange(len(evidence.names))
        for bit in range(int(agents[-1]).bit_length()):
            favour = (agents >> bit & 1) * 2.0 - 1
            yield from map(evidence.completed, (favour, -favour))


class _Shares(NamedTuple):
    mean: Floats
    low: Floats
    high: Floats


class _Games:
    """The matches of the pairs with these `keys`, each from the side of the agent with the earlier place."""

    def __init__(self, matches: Matches, place: Ints, keys: Ints, *, weighted: bool) -> None:
        rows = matches if weighted or matches.outcome is not None else matches.merged
        met, pair = distinct(_keys(place[rows.a], place[rows.b], len(place)))
        wanted = np.isin(met, keys)[pair]
        rows, self._pair, self._pairs = rows.take(wanted), np.searchsorted(keys, met)[pair[wanted]], len(keys)
        swapped, outcome = place[rows.a] > place[rows.b], by_sign(rows.score - 0.5)
        outcome = outcome if rows.outcome is None else rows.outcome
        self._score, self._outcome = (np.where(swapped, 1 - x, x) for x in (rows.score, outcome))
        self._count, self._weighted, self._clustered = rows.count, weighted, rows.cluster is not None
        # Each independent unit's pair, games and points, and how many such units there are.
        if rows.cluster is not None:
            cells, cell = distinct(rows.cluster * len(keys) + self._pair)
            sizes, points = sum_by(cell, rows.count), sum_by(cell, rows.count * self._score)
            self._units: tuple[Any, ...] = cells % len(keys), sizes, points, 1.0
        elif weighted:
            self._units = self._pair, rows.count, rows.count * self._score, 1.0
        else:
            self._units = self._pair, 1.0, self._score, rows.count

    def counts(self) -> dict[str, Floats]:
        unknown = np.where(self._total(np.isnan(self._outcome)) > 0, np.nan, 0)
        ends = {"wins": 1, "draws": 0.5, "losses": 0}
        counts = {name: self._total(self._outcome == end) + unknown for name, end in ends.items()}
        tasks = {"tasks": np.bincount(self._units[0], minlength=self._pairs) * 1.0} if self._clustered else {}
        return {name: values.round(9) for name, values in ({"games": self._total(1)} | counts | tasks).items()}

    def shares(self) -> _Shares:
        """With Wilson's interval for wins, draws and losses, and with Student's for margins."""
        (pair, sizes, points, repeats), games = self._units, self._total(1)
        mean = self._total(self._score) / games
        units = games**2 / sum_by(pair, repeats * sizes**2, self._pairs)  # Kish's effective number
        squares = sum_by(pair, repeats * (points - mean[pair] * sizes) ** 2, self._pairs)
        spread = (units > 1 + 1e-9) & (squares > _NO_SPREAD * games)
        freedom = np.where(spread, units - 1, np.nan)
        distinct_freedom, which = np.unique(freedom, return_inverse=True)  # Student's quantile is slow
        half = stdtrit(distinct_freedom, 1 - ALPHA / 2)[which] * np.sqrt(squares * units / freedom) / games
        most = games**2 / self._total(self._count) if self._weighted else games
        flips = np.minimum(np.fmax(mean * (1 - mean) * (ndtri(ALPHA / 2) / half) ** 2, units), most)
        by_wins = self._total(self._score * 2 % 1 > 0) + self._total(np.abs(self._score - 0.5) > 0.5) == 0
        low, high = np.where(by_wins, wilson_ends(mean.clip(0, 1), flips), (mean - half, mean + half)).clip(0, 1)
        return _Shares(mean, low, high)

    def _total(self, values: Any) -> Floats:
        return sum_by(self._pair, self._count * values, self._pairs)
