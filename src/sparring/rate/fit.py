"""Paired-comparison models, fitted by Newton's method, and the sandwich estimator of their covariance.

Only the gap between two agents' strengths counts. The parameters are a strength for each agent, then one more that all
matches share, such as the first seat's lead.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import LinAlgError, cho_factor, cho_solve
from scipy.linalg.lapack import dpotri
from scipy.sparse.linalg import LinearOperator, cg
from scipy.special import expit, log_expit, stdtr, stdtrit

from sparring.rate.data import Matches, Pairs, distinct
from sparring.tables.table import Floats, sum_by

PRIOR = 0.01  # the default l2
_STEPS = 200
_ENDLESS = 25  # log-odds, beyond which a parameter that runs away would seem to settle, by rounding
_DENSE = 500  # agents, up to which a factorisation beats conjugate gradients


class NoMaximum(Exception):
    """The likelihood has no single maximum at finite values."""


class LogLikelihood(NamedTuple):
    """For each pair: its log-likelihood, that one's first derivatives, and minus its second derivatives."""

    likelihood: Floats
    gap: Floats
    shared: Floats
    gap_gap: Floats
    gap_shared: Floats
    shared_shared: Floats


# It also takes each pair's gap in strength, and the shared parameter.
Model = Callable[[Pairs, Floats, float], LogLikelihood]


def logistic(pairs: Pairs, gap: Floats, shared: float) -> LogLikelihood:
    losses, win, loss, none = pairs.games - pairs.points, expit(gap), expit(-gap), np.zeros(len(gap))
    likelihood = pairs.games * log_expit(gap) - losses * gap
    return LogLikelihood(likelihood, pairs.points * loss - losses * win, none, pairs.games * win * loss, none, none)


def with_seats(pairs: Pairs, gap: Floats, lead: float) -> LogLikelihood:
    terms = logistic(pairs, gap + lead, 0)
    return terms._replace(shared=terms.gap, gap_shared=terms.gap_gap, shared_shared=terms.gap_gap)


@dataclass(frozen=True, eq=False)
class Fit:
    """The maximum of the log-likelihood minus l2 * (the sum of the squared parameters).

    A model that has no use for the shared parameter gives it no curvature, and it stays at 0.
    """

    matches: Matches
    model: Model
    l2: float
    parameters: Floats

    @classmethod
    def of(cls, matches: Matches, model: Model, l2: float) -> "Fit":
        fit = cls(matches, model, l2, np.zeros(matches.agents + 1))
        objective, terms = fit._objective()
        for _ in range(_STEPS):
            step = fit.step(terms)
            settled, before, start = np.abs(step).max() < 1e-8, objective, fit.parameters
            for halvings in range(40):  # a full step can overshoot on lopsided data
                fit = cls(matches, model, l2, start + step / 2**halvings)
                objective, terms = fit._objective()
                if objective >= before - 1e-12 * (1 + abs(before)):
                    break
            if abs(fit.shared) > _ENDLESS and not l2:
                break
            if settled:
                return fit
        raise NoMaximum

    @property
    def strengths(self) -> Floats:
        """In log-odds, with mean 0 in each component."""
        return self.parameters[:-1]

    @property
    def shared(self) -> float:
        return float(self.parameters[-1])

    def terms(self, pairs: Pairs) -> LogLikelihood:
        return self.model(pairs, self.parameters[pairs.a] - self.parameters[pairs.b], self.shared)

    def step(self, terms: LogLikelihood) -> Floats:
        """Newton's step from these parameters."""
        size, a, b = self.matches.agents, self.matches.pairs.a, self.matches.pairs.b
        gradient = np.append(np.bincount(a, terms.gap, size) - np.bincount(b, terms.gap, size), terms.shared.sum())
        return self.solve(self.hessian(terms), gradient - 2 * self.l2 * self.parameters)

    def hessian(self, terms: LogLikelihood) -> Any:
        """Minus the objective's Hessian. It is sparse if there are many agents."""
        size, a, b = len(self.parameters), self.matches.pairs.a, self.matches.pairs.b
        last, weight, mixed = np.full(len(a), size - 1), terms.gap_gap, terms.gap_shared
        diagonal = np.bincount(a, weight, size) + np.bincount(b, weight, size) + 2 * self.l2
        diagonal[-1] += terms.shared_shared.sum() if terms.shared_shared.any() else 1
        parts = [(-weight, a, b), (mixed, a, last), (-mixed, b, last), (diagonal / 2, np.arange(size), np.arange(size))]
        values, rows, columns = (np.concatenate(part) for part in zip(*parts, strict=True))
        if self.matches.agents <= _DENSE:
            half = np.bincount(rows * size + columns, values, size**2).reshape(size, size)
        else:
            half = sparse.csr_array((values, (rows, columns)), (size, size))
        return half + half.T

    def solve(self, hessian: Any, target: Floats) -> Floats:
        """For a target that sums to 0 in each component, the solution that does too."""
        if self.matches.agents <= _DENSE:
            return cho_solve(self.factor(hessian), target, check_finite=False)
        whole = LinearOperator(hessian.shape, lambda x: hessian @ x + self.level_of(x))
        diagonal = hessian.diagonal()
        solution, failed = cg(whole, target, rtol=1e-8, M=sparse.diags_array(1 / np.where(diagonal, diagonal, 1)))
        if failed:
            raise NoMaximum
        return solution

    def factor(self, hessian: Any) -> Any:
        """The Cholesky factor, with each component's mean pinned, as no match says anything about that."""
        dense = hessian.toarray(order="F") if sparse.issparse(hessian) else np.array(hessian, order="F")
        part = self.matches.components
        np.add(dense[:-1, :-1], 1 / np.bincount(part)[part], out=dense[:-1, :-1], where=part[:, None] == part)
        scale = dense[-1, -1]
        try:
            factor = cho_factor(dense, overwrite_a=True, check_finite=False)
        except LinAlgError:
            raise NoMaximum from None
        if not factor[0][-1, -1] ** 2 > 1e-12 * scale:  # the strengths could stand in for the shared parameter
            raise NoMaximum
        return factor

    def level_of(self, values: Floats) -> Floats:
        """For each agent, the mean of its component."""
        part = self.matches.components
        return np.append((np.bincount(part, values[:-1]) / np.bincount(part))[part], 0)

    def _objective(self) -> tuple[float, LogLikelihood]:
        terms = self.terms(self.matches.pairs)
        return terms.likelihood.sum() - self.l2 * self.parameters @ self.parameters, terms


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """The covariance of ratings, which gives their confidence intervals and p-values.

    Attributes:
        covariance: Of each of some agents with the one in the same place among others.
        freedom: Student's degrees of freedom for each agent. Where they are 0, nothing can be said.
    """

    covariance: Callable[[Any, Any], Floats]
    freedom: Floats
    level: float

    def half_widths(self, agents: Any, others: Any = None) -> Floats:
        """Half the width of the confidence interval of these ratings, or of their gaps to others. NaN if none."""
        if others is None:
            return _half_width(self.covariance(agents, agents), self.freedom[agents], self.level)
        return _half_width(*self.of_gaps(agents, others), self.level)

    def p_values(self, gaps: Floats, agents: Any, others: Any) -> Floats:
        """Two-sided, that these gaps between agents and others are 0. 1 where a gap is below 0 or has no interval."""
        variance, freedom = self.of_gaps(agents, others)
        tail = stdtr(_usable(freedom), -gaps / np.sqrt(np.maximum(variance, 1e-24)))
        return np.fmin(2 * tail, 1)

    def of_gaps(self, agents: Any, others: Any) -> tuple[Floats, Floats]:
        """The variances of these gaps, and their degrees of freedom, in which each side counts by its variance."""
        own, other = self.covariance(agents, agents), self.covariance(others, others)
        with np.errstate(divide="ignore", invalid="ignore"):
            freedom = np.fmax((own + other) / (own / self.freedom[agents] + other / self.freedom[others]), 0)
        return own + other - 2 * self.covariance(agents, others), freedom


class Sandwich:
    """The sandwich estimator of a fit's covariance: H^-1 G H^-1, with G from the independent units' gradients.

    It holds also where the model is wrong, as it is for draws, margins and tasks that suit some agents. The plain form
    is too narrow on little data, so by default it gets four corrections (our own choice of known ones):

    - A unit that holds the share h of an agent's information has pulled the fit towards itself. Its residuals are
      divided by sqrt(1 - h), after Bell and McCaffrey (2002).
    - With clusters, an agent gets Student's interval, for 1 / (the sum of h squared) - 1 degrees of freedom.
    - The prior's own variance is added, so an unbeaten agent's interval is wide.
    - Each agent gets the variance of one more game, so a few equal results do not give a width of 0.

    Where all margins are a small part of what a game allows, the last two shrink with them.

    With a `ridge` it is the plain form, and that much is added to H for each match.
    """

    def __init__(self, fit: Fit, level: float, ridge: float | None = None) -> None:
        self._fit, self._level, rows = fit, level, fit.matches.merged
        size, count = rows.agents + 1, rows.count
        self._hessian = fit.hessian(fit.terms(fit.matches.pairs))
        terms = fit.terms(Pairs(rows.a, rows.b, np.ones(len(count)), rows.score, (rows.score == 0.5) * 1.0))
        unit = np.arange(len(count)) if rows.cluster is None else distinct(rows.cluster)[1]
        # Equal matches add up inside a cluster. Otherwise each is a unit of its own.
        within, repeats = (np.ones(len(count)), count) if rows.cluster is None else (count, np.ones(len(count)))
        who = np.stack([rows.a, rows.b, np.full(len(count), size - 1)])
        gradients = np.stack([terms.gap, -terms.gap, terms.shared]) * within * np.sqrt(repeats)
        self._freedom = np.full(size, np.inf)
        if ridge is None:
            information = np.stack([terms.gap_gap, terms.gap_gap, terms.shared_shared]) + 1e-300
            total = sum_by(who, information * count, size)
            share = information * within / total[who]
            if rows.cluster is not None:
                _, cell = distinct((unit * size + who).ravel())  # a cluster and an agent
                share = sum_by(cell, share)[cell].reshape(share.shape)
                squares = sum_by(who, share * information * count / total[who], size)  # the sum of h squared
                self._freedom = np.where(squares > 0, 1 / np.maximum(squares, 1e-300) - 1, 0)
            gradients /= np.sqrt(np.maximum(1 - share[:2].max(0), 0.5))
            extra = 2 * fit.l2 + total / np.maximum(sum_by(who, np.broadcast_to(count, who.shape), size), 1)
            extra *= min(np.abs(2 * rows.score - 1).max(), 1) ** 2 or 1
        else:
            extra = np.zeros(size)
            self._hessian = self._hessian + sparse.eye_array(size) * ridge * count.sum()
        shape = unit.max(initial=0) + 1, size
        by_unit = sparse.csr_array((gradients.ravel(), (np.tile(unit, 3), who.ravel())), shape)
        self._meat = (by_unit.T @ by_unit + sparse.diags_array(extra)).tocsr()

    def uncertainty(self, scale: float) -> Uncertainty:
        """The uncertainty of the strengths, times `scale`, as distances from their component's mean."""
        fit, inverse = self._fit, dpotri(self._fit.factor(self._hessian)[0], overwrite_c=True)[0].T
        for place, row in enumerate(inverse):  # LAPACK fills in one half
            row[place:] = inverse[place:, place]
        for row in inverse[:-1]:
            row -= fit.level_of(row)
        product = inverse @ (self._meat.toarray() if self._meat.nnz > inverse.size / 20 else self._meat)

        def covariance(agents: Any, others: Any) -> Floats:
            """The whole matrix would cost more than all the rest."""
            entries = [inverse[a] @ product[b] for a, b in zip(np.ravel(agents), np.ravel(others), strict=True)]
            return scale**2 * np.reshape(entries, np.shape(agents))

        return Uncertainty(covariance, self._freedom[:-1], self._level)

    def shared_half_width(self) -> float:
        """Half the width of the shared parameter's confidence interval, or NaN."""
        row = self._fit.solve(self._hessian, np.eye(1, len(self._freedom), len(self._freedom) - 1)[0])
        return float(_half_width(row @ self._meat @ row, self._freedom[-1], self._level))


def _half_width(variance: Any, freedom: Any, level: float) -> Floats:
    return stdtrit(_usable(freedom), (1 + level) / 2) * np.sqrt(np.maximum(variance, 0))


def _usable(freedom: Any) -> Floats:
    return np.where(freedom > 1e-6, np.maximum(freedom, 1), np.nan)
