"""The equilibrium of a zero-sum matrix game that has the most entropy. It is unique, and treats clones alike."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.optimize import linprog, minimize
from scipy.special import logsumexp, softmax

from sparring.errors import SparringError
from sparring.tables.table import Floats


def equilibrium(payoff: Floats) -> tuple[Floats, Floats]:
    """The mixtures of the rows, which maximise, and of the columns."""
    payoff = payoff / (np.abs(payoff).max() or 1)
    rows, columns = _widest(payoff)
    value = rows @ payoff @ columns
    return _most_even(value - payoff.T, rows, columns > 0), _most_even(payoff - value, columns, rows > 0)


def _widest(payoff: Floats) -> tuple[Floats, Floats]:
    """An equilibrium that uses every move that any does.

    Mixtures need not sum to 1 here, so each such move can have a weight of 1 or more. A weight is a part of up to 1,
    whose sum is maximised, and a rest.
    """
    height, width = payoff.shape
    size = height + width
    gains = sparse.block_array([[-sparse.csr_array(payoff.T), None], [None, sparse.csr_array(payoff)]])
    value = np.r_[np.ones(width), -np.ones(height)][:, None]
    balance = np.r_[np.ones(height), -np.ones(width)]
    found = linprog(
        np.r_[-np.ones(size), np.zeros(size + 1)],
        A_ub=sparse.hstack([gains, gains, sparse.csr_array(value)]),
        b_ub=np.zeros(size),
        A_eq=[np.r_[balance, balance, 0]],
        b_eq=[0],
        bounds=[(0, 1)] * size + [(0, None)] * size + [(None, None)],
    )
    if not found.success or found.fun > -1:
        raise SparringError(f"No equilibrium was found, as the payoffs differ too much in size. {found.message}")
    weights = (found.x[:size] + found.x[size:-1]) * (found.x[:size] > 0.5)
    return weights[:height] / weights[:height].sum(), weights[height:] / weights[height:].sum()


def _most_even(limits: Floats, start: Floats, tight: NDArray[np.bool_]) -> Floats:
    """The most entropy on the support of `start`, with limits @ p <= 0. That is softmax(-limits' @ multipliers)."""
    support = start > 0
    limits = limits[:, support]
    if np.linalg.matrix_rank(np.vstack([limits[tight], np.ones(support.sum())]), 1e-9) == support.sum():
        return start

    def dual(multipliers: Floats) -> tuple[float, Floats]:
        logits = -multipliers @ limits
        return logsumexp(logits), -limits @ softmax(logits)

    bounds, options = [(None if equal else 0, None) for equal in tight], {"ftol": 0, "gtol": 1e-12, "maxcor": 50}
    best = minimize(dual, np.zeros(len(limits)), jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    mixture = np.zeros(len(start))
    mixture[support] = softmax(-best.x @ limits)
    return mixture
