"""The uncertainty of a fit: Cov = H^-1 G H^-1, where G is how much the independent units pull apart.

This holds also where the model is wrong, as it is for draws, margins and tasks that suit some agents. The plain form
is too narrow on little data, so by default it gets four corrections (our own choice of known ones):

- A unit that holds the share h of an agent's information has pulled the fit towards itself. Its residuals are divided
  by sqrt(1 - h), after Bell and McCaffrey (2002).
- With clusters, an agent gets Student's interval, for 1 / (the sum of h squared) - 1 degrees of freedom.
- The prior's own variance is added, so an unbeaten agent's interval is wide.
- Each agent gets the variance of one more game, so a few equal results do not give a width of 0.

Where all margins are a small part of what a game allows, the last two shrink with them.
"""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dpotri

from sparring.rate.likelihood import Fit
from sparring.rate.matches import Pairs, distinct
from sparring.rate.method import Spread, half_width
from sparring.tables.table import Floats, sum_by


class Sandwich:
    """With a `ridge` it is the plain form, and that much is added to H for each match."""

    def __init__(self, fit: Fit, level: float, ridge: float | None = None) -> None:
        self._fit, self._level, rows = fit, level, fit.matches.merged
        size, count = rows.agents + 1, rows.count
        self._hessian = fit.hessian(fit.terms(fit.matches.pairs))
        terms = fit.terms(Pairs(rows.a, rows.b, np.ones(len(count)), rows.score, (rows.score == 0.5) * 1.0))
        unit = np.arange(len(count)) if rows.cluster is None else distinct(rows.cluster)[1]
        # Equal matches add up inside a cluster. Otherwise each is a unit of its own.
        within, repeats = (np.ones(len(count)), count) if rows.cluster is None else (count, np.ones(len(count)))
        who = np.stack([rows.a, rows.b, np.full(len(count), size - 1)])
        pulls = np.stack([terms.gap, -terms.gap, terms.shared]) * within * np.sqrt(repeats)
        self._freedom = np.full(size, np.inf)
        if ridge is None:
            information = np.stack([terms.gap_gap, terms.gap_gap, terms.shared_shared]) + 1e-300
            total = sum_by(who, information * count, size)
            share = information * within / total[who]
            if rows.cluster is not None:
                share = _shares_of_clusters(share, who, unit, size)
                squares = sum_by(who, share * information * count / total[who], size)  # the sum of h squared
                self._freedom = np.where(squares > 0, 1 / np.maximum(squares, 1e-300) - 1, 0)
            pulls /= np.sqrt(np.maximum(1 - share[:2].max(0), 0.5))
            extra = 2 * fit.l2 + total / np.maximum(sum_by(who, np.broadcast_to(count, who.shape), size), 1)
            extra *= min(np.abs(2 * rows.score - 1).max(), 1) ** 2 or 1
        else:
            extra = np.zeros(size)
            self._hessian = self._hessian + sparse.eye_array(size) * ridge * count.sum()
        pulled = sparse.csr_array((pulls.ravel(), (np.tile(unit, 3), who.ravel())), (unit.max(initial=0) + 1, size))
        self._meat = (pulled.T @ pulled + sparse.diags_array(extra)).tocsr()

    def spread(self, scale: float) -> Spread:
        """Of the strengths, times `scale`, as distances from their component's mean."""
        fit, inverse = self._fit, dpotri(self._fit.factor(self._hessian)[0], overwrite_c=True)[0].T
        for place, row in enumerate(inverse):  # LAPACK fills in one half
            row[place:] = inverse[place:, place]
        for row in inverse[:-1]:
            row -= fit.level_of(row)
        pulled = inverse @ (self._meat.toarray() if self._meat.nnz > inverse.size / 20 else self._meat)

        def covariance(agents: Any, others: Any) -> Floats:
            """The whole matrix would cost more than all the rest."""
            entries = [inverse[a] @ pulled[b] for a, b in zip(np.ravel(agents), np.ravel(others), strict=True)]
            return scale**2 * np.reshape(entries, np.shape(agents))

        return Spread(covariance, self._freedom[:-1], self._level)

    def shared_reach(self) -> float:
        """Half the width of the shared parameter's interval, or NaN."""
        row = self._fit.solve(self._hessian, np.eye(1, len(self._freedom), len(self._freedom) - 1)[0])
        return float(half_width(row @ self._meat @ row, self._freedom[-1], self._level))


def _shares_of_clusters(share: Floats, who: Any, cluster: Any, size: int) -> Floats:
    cell = distinct((cluster * size + who).ravel())[1]
    return sum_by(cell, share)[cell].reshape(share.shape)
