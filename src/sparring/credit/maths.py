"""Grouped statistics in float64. `pool` numbers each value's group, and each result has one entry for each value."""

import numpy as np

from sparring.tables import Floats, Ints, sum_by

CONSTANT_RANGE = 1e-9


def ratio(above: Floats | Ints | float, below: Floats | Ints) -> Floats:
    """0 where there is nothing to divide by."""
    return above / np.where(below > 0, below, np.inf)


def total(values: Floats, pool: Ints) -> Floats:
    return sum_by(pool, values)[pool]


def count(pool: Ints) -> Ints:
    return np.bincount(pool)[pool]


def mean(values: Floats, pool: Ints, weights: Floats | None = None) -> Floats:
    """The mean of each value's pool; 0 where the pool has no weight."""
    sums, sizes = np.bincount(pool, values if weights is None else values * weights), np.bincount(pool, weights)
    return ratio(sums, sizes)[pool]


def highest(values: Floats, pool: Ints) -> Floats:
    return _highest(values, pool)[pool]


def centre(values: Floats, pool: Ints, weights: Floats | None = None) -> Floats:
    """Each value minus the mean of its pool. A constant pool gives exactly 0, not rounding error."""
    constant = _highest(values, pool) + _highest(-values, pool) < CONSTANT_RANGE
    return np.where(constant[pool], 0.0, values - mean(values, pool, weights))


def deviation(centred: Floats, pool: Ints, ddof: int = 1) -> Floats:
    """The standard deviation of each value's pool; 0 in a pool of one."""
    return np.sqrt(np.bincount(pool, centred**2) / np.maximum(np.bincount(pool) - ddof, 1))[pool]


def standardise(values: Floats, pool: Ints, ddof: int = 1) -> Floats:
    """The z-score of each value within its pool."""
    centred = centre(values, pool)
    return centred / (deviation(centred, pool, ddof) + 1e-6)


def whiten(values: Floats, pool: Ints) -> Floats:
    """As `standardise`, but with verl's guard against dividing by 0."""
    centred = centre(values, pool)
    return centred / np.sqrt(deviation(centred, pool) ** 2 + 1e-8)


def rank(values: Floats, pool: Ints) -> Ints:
    """Each value's place in its pool, from 0 for the lowest. Ties keep their order."""
    order, sizes = np.lexsort((values, pool)), np.bincount(pool)
    ranks = np.empty(len(values), np.int64)
    ranks[order] = np.arange(len(values)) - (np.cumsum(sizes) - sizes)[pool[order]]
    return ranks


def _highest(values: Floats, pool: Ints) -> Floats:
    top = np.full(pool.max(initial=-1) + 1, -np.inf)
    np.maximum.at(top, pool, values)
    return top
