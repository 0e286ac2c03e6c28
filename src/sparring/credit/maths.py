"""Sums and means over trajectories and pools, in float64."""

import numpy as np

from sparring.tables import Steps
from sparring.tables.table import Floats, Ints

CONSTANT_RANGE = 1e-9


def centre(values: Floats, pool: Ints) -> Floats:
    """Each value less the mean of its pool. A constant pool gives exactly 0, not rounding error."""
    size = np.bincount(pool)
    high, low = np.full(len(size), -np.inf), np.full(len(size), np.inf)
    np.maximum.at(high, pool, values)
    np.minimum.at(low, pool, values)
    mean = np.bincount(pool, values) / np.maximum(size, 1)
    return np.where((high - low < CONSTANT_RANGE)[pool], 0.0, values - mean[pool])


def deviation(centred: Floats, pool: Ints) -> Floats:
    """For each value, the sample standard deviation (ddof 1) of its pool; 0 in a pool of one."""
    return np.sqrt(np.bincount(pool, centred**2) / np.maximum(np.bincount(pool) - 1, 1))[pool]


def total_rewards(steps: Steps) -> Floats:
    """The undiscounted return of each trajectory."""
    return np.bincount(steps.trajectories(), steps["reward"]).astype(np.float64)


def decisions_left(steps: Steps) -> Ints:
    """For each row, how many more decisions its agent makes in that episode."""
    trajectory = steps.trajectories()
    order = np.lexsort((steps.turns(), trajectory))
    left = np.empty(len(steps), np.int64)
    left[order] = np.cumsum(np.bincount(trajectory))[trajectory[order]] - 1 - np.arange(len(steps))
    return left


def rewards_to_go(steps: Steps, gamma: float) -> Floats:
    """G_t = r_t + gamma * G_(t+1), along each agent's own decisions."""
    trajectory, left = steps.trajectories(), decisions_left(steps)
    returns = steps["reward"].astype(np.float64)
    following = np.zeros(trajectory.max() + 1)
    for rows in np.split(np.argsort(left, kind="stable"), np.cumsum(np.bincount(left))[:-1]):
        returns[rows] += gamma * following[trajectory[rows]]
        following[trajectory[rows]] = returns[rows]
    return returns
