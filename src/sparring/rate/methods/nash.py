"""Nash averaging and maximal lotteries: ratings from the maximum-entropy equilibrium of a zero-sum matrix game."""

import numpy as np
from numpy.typing import NDArray
from pydantic.dataclasses import dataclass
from scipy import sparse
from scipy.optimize import linprog, minimize
from scipy.special import logsumexp, softmax

from sparring.core.errors import SparringError, listed
from sparring.core.registry import STRICT
from sparring.rate.data import Evidence
from sparring.rate.methods.base import Ratings
from sparring.tables.table import Floats

TIED = "Every agent that the equilibrium uses ties for first place. That is how this method works."


def equilibrium(payoff: Floats) -> tuple[Floats, Floats]:
    """The maximum-entropy mixtures of the rows, which maximise, and of the columns. They treat clones alike."""
    payoff = payoff / (np.abs(payoff).max() or 1)
    rows, columns = _full_support(payoff)
    value = rows @ payoff @ columns
    return _max_entropy(value - payoff.T, rows, columns > 0), _max_entropy(payoff - value, columns, rows > 0)


def _full_support(payoff: Floats) -> tuple[Floats, Floats]:
    """An equilibrium that uses every action that any does.

    Mixtures need not sum to 1 here, so each such action can have a weight of 1 or more. A weight is a part of up to 1,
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


def _max_entropy(limits: Floats, start: Floats, tight: NDArray[np.bool_]) -> Floats:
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


class NashAveraging:
    """The payoff against the equilibrium of the agents' own game. Entering an agent twice changes no rating.

        rating = A p,  A = (payoffs - their transpose) / 2,  p = the equilibrium of A with the most entropy

    From matches, A is wins minus losses for each game.

    Paper: arXiv:1806.02643.
    Follows: OpenSpiel's code.
    """

    def __call__(self, evidence: Evidence) -> Ratings:
        payoffs = evidence.payoffs()
        nash, _ = equilibrium(payoffs)
        ratings = payoffs @ nash * (nash == 0)
        details = {"nash": dict(zip(evidence.names, nash.tolist(), strict=True))}
        notes = [TIED] if nash.max() < 1 else []
        return Ratings(ratings, "the payoff against the equilibrium", details=details, notes=notes)


class NashAveragingTasks:
    """The mean score on the hardest mixture of tasks. Entering a task twice changes no rating.

    Each task is scaled to [0, 1] over the agents. The agents maximise that score and the tasks minimise it, and the
    mixture is the equilibrium with the most entropy.

    Paper: arXiv:1806.02643.
    Follows: OpenSpiel's code, but a task on which all agents score the same is left out.
    """

    def __call__(self, evidence: Evidence) -> Ratings:
        table, tasks = evidence.table()
        varies = np.ptp(table, axis=0) > 0
        if not varies.any():
            raise SparringError("All agents have the same score on every task, so there is nothing to rank.")
        table, tasks = table[:, varies], np.array(tasks)[varies].tolist()
        scaled = (table - table.min(0)) / np.ptp(table, axis=0)
        agents, mixture = equilibrium(scaled)
        ratings = scaled @ mixture
        ratings[agents > 0] = ratings.max()
        details = {
            "agent_nash": dict(zip(evidence.names, agents.tolist(), strict=True)),
            "task_nash": dict(zip(tasks, mixture.tolist(), strict=True)),
            "task_rating": dict(zip(tasks, (-agents @ scaled).tolist(), strict=True)),
        }
        used = [task for task, weight in zip(tasks, mixture, strict=True) if weight]
        notes = [f"{len(used)} of {len(varies)} tasks decide these ratings: {listed(used)}."]
        if agents.max() < 1:
            notes.append(TIED)
        return Ratings(ratings, "the scaled score on the hardest mixture of tasks", details=details, notes=notes)


@dataclass(frozen=True, kw_only=True, config=STRICT)
class MaximalLottery:
    """A lottery over the agents that no agent beats on average. A clone changes nobody else's chance.

    Paper: "Evaluating Agents using Social Choice Theory", arXiv:2312.03121.
    Follows: OpenSpiel's code. Where there are several, we take the one with the most entropy.

    Attributes:
        iterative: Take the lottery's agents off as the top level, and go on with the rest. An agent's rating is its
            chance, plus the number of levels below its own. Otherwise it is its chance in the first lottery.
    """

    iterative: bool = True

    def __call__(self, evidence: Evidence) -> Ratings:
        margins = evidence.margins()
        if not self.iterative:
            return Ratings(equilibrium(margins)[0], "the chance in the lottery")
        ratings, left = np.zeros(len(margins)), np.arange(len(margins))
        while len(left):
            among = margins[np.ix_(left, left)]
            winner = (among > 0).sum(1) == len(left) - 1
            chances = winner * 1.0 if winner.any() else equilibrium(among)[0]
            ratings[ratings > 0] += 1
            ratings[left], left = chances, left[chances == 0]
        return Ratings(ratings, "the levels below, plus the chance in its own level's lottery")
