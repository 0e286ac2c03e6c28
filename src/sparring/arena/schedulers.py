"""Schedules: which two entrants of an arena meet next."""

import dataclasses
from collections.abc import Iterator, Sequence
from random import Random
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeFloat, PositiveInt
from pydantic.dataclasses import dataclass
from scipy.special import expit

from sparring.core.registry import STRICT
from sparring.rate.data import Evidence, Matches, distinct
from sparring.rate.fit import PRIOR, Fit, Sandwich, logistic
from sparring.rate.methods.base import Level
from sparring.rate.uncertainty import against
from sparring.tables.table import Floats, Ints, sum_by

_L2 = 0.1  # firmer than a rating's prior, or one early loss would bury an agent
_SHARPEST = 32  # the scale of the stopping bar, in matches: it is lowest at some hundreds
_ACROSS, _INSIDE = 5.0, 2.0  # the weights of a pair that straddles the edge of the top, and of one inside it
_LEAST_SHARE = 0.5  # of the matches that a round robin would give an agent


@dataclasses.dataclass(eq=False)
class Tally:
    """The results so far, as a schedule sees them.

    A match's games count as one result, their mean. The first four attributes are [agents, agents].

    Attributes:
        met: Matches that were booked, failed ones too. It goes up while a batch is being chosen.
        results, points, squares: Those that have a result; the row's scores in them, summed; and their squares.
        returns, counts: For each agent, the sum and the number of its returns.
        span: The highest return minus the lowest.
        able: Who can play.
    """

    met: Ints
    results: Floats
    points: Floats
    squares: Floats
    returns: Floats
    counts: Floats
    span: float
    able: NDArray[np.bool_]

    @classmethod
    def of(cls, evidence: Evidence | None, names: Sequence[str], met: Ints) -> Self:
        size, able = len(names), np.ones(len(names), bool)
        if evidence is None:
            none = np.zeros((size, size))
            return cls(met, none, none, none, none[0], none[0], 0.0, able)
        place = np.array([names.index(name) for name in evidence.names])
        rows, scores = evidence.matches, evidence.scores
        a, b, score = place[np.r_[rows.a, rows.b]], place[np.r_[rows.b, rows.a]], np.r_[rows.score, 1 - rows.score]
        unit = np.tile(np.arange(len(rows.a)) if rows.cluster is None else rows.cluster, 2)
        keys, cell = distinct((unit * size + a) * size + b)
        mean = np.bincount(cell, score) / np.bincount(cell)
        results, points, squares = (sum_by(keys % size**2, mean**n, size**2).reshape(size, size) for n in range(3))
        counts, returns = (sum_by(place[scores.agent], scores.score**n, size) for n in range(2))
        return cls(met, results, points, squares, returns, counts, float(np.ptp(scores.score)), able)

    def pairs(self) -> tuple[Ints, ...]:
        """Those that can meet."""
        return np.nonzero(np.triu(np.outer(self.able, self.able), 1))


class Scheduler(Protocol):
    """Chooses pairs. It keeps no state, so a resumed arena chooses as an unbroken one would.

    It may also have:
        settled(evidence) -> bool: Whether no more games are needed.
        least_batch: How many matches it can choose at once without loss, if it makes no use of results.
    """

    def __call__(self, tally: Tally, seed: int) -> Iterator[tuple[int, int]]:
        """Pairs without an end. No result comes in while they are drawn."""


def batch_size(matches: int) -> int:
    """How many matches are chosen at once after this many. Models play faster in batches, and a tenth costs little."""
    return max(16, matches // 10)


class RoundRobin:
    """Every pair equally often. The pair that has met least goes next, so a newcomer first catches up.

    Paper: none.
    Follows: the textbook method.
    """

    least_batch = 32

    def __call__(self, tally: Tally, seed: int) -> Iterator[tuple[int, int]]:
        a, b = tally.pairs()
        while True:
            busy = tally.met.sum(1)  # in a round that is cut short, everybody should still have played
            best = np.lexsort((busy[a] + busy[b], tally.met[a, b]))[0]
            yield int(a[best]), int(b[best])


class UniformPairs:
    """Any pair, at random: the baseline for the others.

    Paper: active evaluation, arXiv:2601.07651.
    Follows: our own reading.
    """

    def __call__(self, tally: Tally, seed: int) -> Iterator[tuple[int, int]]:
        pairs, draw = list(zip(*(side.tolist() for side in tally.pairs()), strict=True)), Random(seed)
        while True:
            yield draw.choice(pairs)


@dataclass(frozen=True, config=STRICT)
class UCB:
    """The two agents with the highest upper bounds on their mean returns.

        bound = mean + exploration * (the span of all returns) * sqrt(ln(all counts) / its count)

    Paper: active evaluation, arXiv:2601.07651.
    Follows: our own reading.
    """

    exploration: NonNegativeFloat = 2**0.5

    def __call__(self, tally: Tally, seed: int) -> Iterator[tuple[int, int]]:
        means, counts = tally.returns / np.maximum(tally.counts, 1), tally.counts + 1e-9
        while True:
            bonus = (self.exploration * tally.span + 1e-3) * np.sqrt(np.log(counts.sum() + 2) / counts)
            a, b = np.argsort(np.where(tally.able, -means - bonus, np.inf), kind="stable")[:2]
            counts[[a, b]] += 1
            yield int(a), int(b)


@dataclass(frozen=True, config=STRICT)
class Active:
    """Spends each match where it most reduces the uncertainty about the top agents and their order.

    A Bradley-Terry fit gives each pair's gap a variance V, and z = gap / sqrt(V), or that of their own
    games if it is larger. The pair's risk is w exp(-z^2 / 2) / V, where w is 5 if it straddles the edge of the top,
    2 if both are inside, and else 0. The next match is the one whose result takes most off the sum of risk * V.

    But an agent with less than half the mean number of matches goes first, and meets the top agents in turn.
    Otherwise its play would stop just after its unluckiest games, which biases all ratings through their mean.

    Paper: none.
    Follows: our own design.

    Attributes:
        top: How many places matter.
        stop: End the arena once these places are settled with this confidence, such as 0.95.
    """

    top: PositiveInt = 3
    stop: Level | None = None

    def __call__(self, tally: Tally, seed: int) -> Iterator[tuple[int, int]]:
        strengths = Fit.of(Matches.of_wins(tally.points), logistic, _L2).strengths
        gaps = strengths[:, None] - strengths
        chance = expit(gaps)
        information = chance * chance.T / _dispersion(tally, chance)  # of one more result
        covariance = np.linalg.inv(_laplacian(tally.results * information) + 2 * _L2 * np.eye(len(gaps)))
        inside = np.argsort(np.argsort(-strengths, kind="stable")) < self.top
        weights = _ACROSS * (inside[:, None] != inside) + _INSIDE * np.outer(inside, inside)
        np.fill_diagonal(weights, 0)
        # Where one side never loses, the fit stays unsure of the gap's size long after their games have shown its sign.
        head_to_head = (2 * tally.points - tally.results) ** 2 / (
            4 * (tally.squares - tally.points) + tally.results + 1
        )
        a, b = tally.pairs()
        jitter = 1 + 1e-9 * np.random.default_rng(seed).random(len(a))  # among equals, no agent is always first
        while True:
            variance = _of_gaps(covariance) + 1e-12
            log_risk = np.where(weights > 0, -np.maximum(gaps**2 / variance, head_to_head) / 2, -np.inf)
            risk = weights * np.exp(log_risk - log_risk.max()) / variance
            gain = information / (1 + information * variance)
            worth = _of_gaps(covariance @ _laplacian(risk) @ covariance) * gain
            best = _overdue(tally, inside, jitter)
            if best is None:
                best = (worth[a, b] * jitter).argmax()
            yield int(a[best]), int(b[best])
            shift = covariance[a[best]] - covariance[b[best]]
            covariance = covariance - gain[a[best], b[best]] * np.outer(shift, shift)

    def settled(self, evidence: Evidence) -> bool:
        """Whether each top agent is clear of the next, and the last of them is clear of all the rest."""
        if self.stop is None or evidence.components.any():
            return False
        order = np.argsort(-Fit.of(evidence.matches, logistic, PRIOR).strengths)
        gaps = [(order[min(place, self.top - 1)], lower) for place, lower in enumerate(order[1:])]
        error = (1 - self.stop) / len(gaps)
        return all(_is_clear(against(evidence, np.array([a]), np.array([b])).matches, a, b, error) for a, b in gaps)


def _overdue(tally: Tally, inside: NDArray[np.bool_], jitter: Floats) -> int | None:
    """If an agent is short of its share, which of `tally.pairs()` is its next match.

    It is against the top, whose strengths are known best. Among themselves, the others could drift as a block.
    """
    played = np.where(tally.able, tally.met.sum(1), np.inf)
    if played.min() >= _LEAST_SHARE * played[tally.able].mean():
        return None
    a, b = tally.pairs()
    own, other = np.where(played[a] <= played[b], [a, b], [b, a])
    return int(np.lexsort((jitter, played[other], tally.met[a, b], ~inside[other], played[own]))[0])


def _is_clear(matches: Matches, upper: int, lower: int, error: float) -> bool:
    """A score test: fit the two as equals, and see how hard the games pull them apart.

    Unlike an interval, that also works where one side never loses. The bar is Robbins' for a normal mixture, which may
    be looked at after every batch.
    """
    same = np.where(np.arange(matches.agents + 1) == lower, upper, np.arange(matches.agents + 1))
    tied = Fit.of(dataclasses.replace(matches, a=same[matches.a], b=same[matches.b]), logistic, PRIOR).parameters[same]
    fit = Fit(matches, logistic, PRIOR, tied - np.append(np.full(matches.agents, tied[:-1].mean()), 0))
    step = fit.step(fit.terms(matches.pairs))
    # The plain sandwich is enough here: n clusters can never give a score of more than sqrt(n) standard errors.
    variance = Sandwich(fit, 1 - error, ridge=0).uncertainty(1).of_gaps(upper, lower)[0] + 1e-12
    seen = (matches.count.sum() if matches.cluster is None else len(np.unique(matches.cluster))) / _SHARPEST
    bar = np.sqrt((1 + 1 / seen) * (np.log1p(seen) - 2 * np.log(error)))
    return bool(step[upper] - step[lower] > bar * np.sqrt(variance))


def _dispersion(tally: Tally, chance: Floats) -> float:
    """How much results vary, against single wins and losses. Draws, margins and swapped seats all vary less."""
    seen = tally.squares - 2 * chance * tally.points + chance**2 * tally.results
    return float((seen.sum() + 2) / ((tally.results * chance * chance.T).sum() + 2))


def _laplacian(weights: Floats) -> Floats:
    return np.diag(weights.sum(1)) - weights


def _of_gaps(form: Floats) -> Floats:
    """x' form x, for each x that is one agent minus another."""
    own = form.diagonal()
    return own[:, None] + own - 2 * form
