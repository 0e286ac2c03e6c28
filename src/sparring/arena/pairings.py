"""The statistics of a cross-play matrix: each pairing's return, and the gap between self-play and cross-play."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import hypot, inf, sqrt
from typing import Any

import numpy as np

from sparring.stats import Figure, Span, mean_of, paired, t_quantile
from sparring.tables import Results
from sparring.tables.table import Floats, sum_by

LEAST_POLICIES = 5  # for an interval over policies


@dataclass(frozen=True, kw_only=True)
class Returns:
    """What some agents earned on average in each pairing.

    A failed episode is in no mean, and each interval allows for it at its worst and best.

    Attributes:
        agents: Whose return it is.
        matrix: `matrix[row][column]`, with an interval over tasks. None where no episode was completed, and then so
            are the other figures.
        self_play, cross_play: The means of the diagonal, and of all other cells.
        gap: Self-play minus cross-play. Its interval is over tasks, so it speaks of these very policies.
        gap_over_policies: The same, with an interval for other policies that are made in the same way, such as more
            seeds of a recipe. It takes five policies.
    """

    agents: list[str]
    matrix: dict[str, dict[str, Figure | None]]
    self_play: Figure | None
    cross_play: Figure | None
    gap: Figure | None
    gap_over_policies: Figure | None


class Pairings:
    """Statistics of the `results` of each (row, column), in which `group` is the task and all tasks are the same."""

    def __init__(
        self, results: Mapping[tuple[str, str], Results], names: Sequence[str], tasks: int, repeats: int
    ) -> None:
        self._results, self._names, self._tasks, self._repeats = results, names, tasks, repeats
        everyone = Results.joined(list(results.values()))
        self._span, self._limits = everyone.span(), everyone.limits()

    def returns(self, agents: Sequence[str]) -> Returns:
        completed, worst, best = (self._task_means(agents, missing) for missing in (None, *self._limits))
        counts = (~np.isnan(completed)).sum(2)
        means = np.nansum(completed, 2) / np.where(counts, counts, np.nan)
        span = (
            self._span if self._span and self._span[0] <= self._limits[0] <= self._limits[1] <= self._span[1] else None
        )

        def mean(cells: Any) -> Figure | None:
            ends = (
                mean_of(x[cells].reshape(-1, self._tasks).mean(0).tolist(), self._repeats, span) for x in (worst, best)
            )
            return self._figure(means[cells].mean(), ends)

        same = np.eye(len(self._names), dtype=bool)
        narrowest, widest = np.where(same[..., None], worst, best), np.where(same[..., None], best, worst)

        def gap(interval: Callable[[Floats, int, Span | None], Figure]) -> Figure | None:
            return self._figure(_gap(means), (interval(x, self._repeats, span) for x in (narrowest, widest)))

        places = list(enumerate(self._names))
        return Returns(
            agents=list(agents),
            matrix={row: {column: mean((i, j)) for j, column in places} for i, row in places},
            self_play=mean(same),
            cross_play=mean(~same),
            gap=gap(_gap_over_tasks),
            gap_over_policies=gap(_gap_over_policies) if len(self._names) >= LEAST_POLICIES else None,
        )

    def _figure(self, mean: Floats, extremes: Iterable[Figure]) -> Figure | None:
        """The completed episodes' mean, in an interval that spans those with the others at their worst and best."""
        return None if np.isnan(mean) else Figure(float(mean), samples=self._tasks).widened(*extremes)

    def _task_means(self, agents: Sequence[str], missing: float | None) -> Floats:
        """[rows, columns, tasks], with `missing` for each unresolved episode. With None, failed ones are left out."""
        means = np.full((len(self._names), len(self._names), self._tasks), np.nan)
        for (row, column), results in self._results.items():
            own = results.sound() if missing is None else results
            own = own.take(np.isin(own["agent"], agents))
            task = own["group"].astype(np.int64)
            counts = np.bincount(task, minlength=self._tasks)
            totals = sum_by(task, own.filled(missing or 0.0), self._tasks)
            means[self._names.index(row), self._names.index(column)] = totals / np.where(counts, counts, np.nan)
        return means if missing is None else np.nan_to_num(means, nan=missing)


def _gap(cells: Floats) -> Floats:
    """The diagonal's mean minus that of the rest, over the first two axes."""
    same = np.eye(len(cells), dtype=bool)
    return cells[same].mean(0) - cells[~same].mean(0)


def _gap_over_tasks(returns: Floats, repeats: int, span: Span | None) -> Figure:
    """The gap is taken on each task, so that the luck which all pairings share there cancels."""
    return paired(_gap(returns).tolist(), repeats, span)


def _gap_over_policies(returns: Floats, repeats: int, span: Span | None) -> Figure:
    """The jackknife leaves out a policy's row and column at once, as those cells are not independent.

    All policies met the same tasks, whose luck it therefore cannot see, so their interval is added in quadrature.
    """
    cells, count, gap = returns.mean(2), len(returns), _gap_over_tasks(returns, repeats, span)
    without = [_gap(np.delete(np.delete(cells, policy, 0), policy, 1)) for policy in range(count)]
    half = t_quantile(count - 1) * sqrt((count - 1) * np.var(without))
    below, above = (hypot(half, 0 if end is None else end - gap.mean) for end in (gap.low, gap.high))
    widest = span[1] - span[0] if span else inf
    return Figure(gap.mean, max(gap.mean - below, -widest), min(gap.mean + above, widest))
