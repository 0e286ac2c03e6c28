"""Diagnostics for any ranking: head-to-head tests, cycles and split-half reliability."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order, connected_components
from scipy.special import ndtr, ndtri

from sparring.core.errors import SparringError
from sparring.rate.data import Evidence, Matches, distinct
from sparring.rate.methods.base import Method
from sparring.tables.table import Floats, Ints

_CYCLES = 3  # the most that are shown
_SPLITS = 5
_SMALL = 10_000_000  # agents times rows, up to which several splits are tried


class HeadToHead:
    """Each pair's lead as a z-score: the sum of the clusters' margins, over the root of their summed squares."""

    def __init__(self, matches: Matches) -> None:
        self._rows = matches.merged

    @cached_property
    def leads(self) -> Any:
        """The z-scores, as a sparse and antisymmetric [agents, agents]."""
        rows, size = self._rows, self._rows.agents
        keys, pair = distinct(np.minimum(rows.a, rows.b) * size + np.maximum(rows.a, rows.b))
        margin = np.where(rows.a < rows.b, 1, -1) * (2 * rows.score - 1)
        if rows.cluster is None:
            squares = np.bincount(pair, rows.count * margin**2)
        else:
            cells, cell = distinct(rows.cluster * len(keys) + pair)
            squares = np.bincount(cells % len(keys), np.bincount(cell, rows.count * margin) ** 2)
        lead = np.bincount(pair, rows.count * margin) / np.sqrt(squares + 1e-12)
        upper = sparse.csr_array((lead, (keys // size, keys % size)), (size, size))
        return upper - upper.T

    def p_values(self, agents: Ints, others: Ints) -> Floats:
        """Two-sided p-values, that each of these agents is level with its other. 1 where it is not ahead."""
        return np.minimum(2 * ndtr(-np.asarray(self.leads[agents, others]).ravel()), 1)

    def duels(self, close: Sequence[tuple[int, int]], order: Ints) -> list[tuple[int, int]]:
        """Clear wins that the ranking does not show: over a higher agent, or over a `close` neighbour below."""
        leads, place = self.leads.tocoo(), np.argsort(order)
        upsets = (place[leads.row] > place[leads.col]) & (leads.data > -ndtri(0.05 / max(leads.nnz, 1)))
        widest = np.flatnonzero(upsets)[np.argsort(-leads.data[upsets].round(9), kind="stable")]
        bar = -ndtri(0.025 / max(len(close), 1))
        return [*zip(leads.row[widest], leads.col[widest], strict=True), *(x for x in close if self.leads[x] > bar)]

    def cycles(self, *, clear: bool) -> list[list[int]]:
        """A short cycle in each strongly connected component. The bar for a `clear` win rises with the pairs."""
        wins = self.leads > (max(-ndtri(0.1 / max(self.leads.nnz, 1)), 1.64) if clear else 1e-6)
        _, part = connected_components(wins, connection="strong")
        cycles = []
        for component in np.flatnonzero(np.bincount(part) > 1)[:_CYCLES]:
            start = int((part == component).argmax())
            order, before = breadth_first_order(wins, start)
            cycle = [int(order[wins[:, [start]].toarray()[order, 0]][0])]
            while cycle[-1] != start:
                cycle.append(int(before[cycle[-1]]))
            cycles.append(cycle[::-1])
        return sorted(cycles)


def split_half(evidence: Evidence, method: Method) -> float | None:
    """Kendall's tau-b between the halves' ratings, over the agents that both can compare; the mean of some splits."""
    if len(evidence.tasks) < 2 or (evidence.played and evidence.played.cluster is None):
        return None
    rows, taus = len(evidence.played.a if evidence.played else evidence.scores.task), []
    for split in range(_SPLITS if rows * len(evidence.names) < _SMALL else 1):
        half = np.random.default_rng(split).permutation(len(evidence.tasks)) % 2 == 0
        with suppress(SparringError):  # a half may have too little for this method
            halves = [evidence.on_tasks(kept) for kept in (half, ~half)]
            both = (halves[0].components == 0) & (halves[1].components == 0)
            if both.sum() > 1:
                taus.append(_tau(*(method(part).values[both].round(9) for part in halves)))
    known = [tau for tau in taus if tau is not None]
    return float(np.mean(known)) if known else None


def _tau(first: Floats, second: Floats) -> float | None:
    """Kendall's tau-b, or None if a side is all ties. SciPy's takes longer to import than most ratings do to fit."""
    sums = np.zeros(3)
    for x, y in zip(first, second, strict=True):
        one, other = np.sign(first - x), np.sign(second - y)
        sums += one @ other, one @ one, other @ other
    concordance, untied_first, untied_second = sums
    return concordance / np.sqrt(untied_first * untied_second) if untied_first and untied_second else None
