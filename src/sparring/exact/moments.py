"""Sums over batches from which an audit's figures follow, and their jackknife intervals."""

from typing import NamedTuple

import numpy as np

from sparring.exact.gradient import Exact
from sparring.exact.graph import GameGraph
from sparring.exact.samples import Sample
from sparring.tables.table import Floats

_NEGLIGIBLE = 1e-9
_CLEAR = 10  # the mean has a direction only once its square is this many times its own variance


class Moments(NamedTuple):
    """Each field is [blocks, scopes], but `estimates`, which is [blocks, choices]. A block is some batches."""

    batches: Floats
    cosines: Floats
    squares: Floats
    own_squares: Floats  # these three are about the advantages, row by row
    products: Floats
    exact_squares: Floats
    estimates: Floats


class Gauge:
    """Sets estimated gradients against the exact one. Scope 0 is all agents together, and then comes each."""

    def __init__(self, graph: GameGraph, profile: Floats, exact: Exact) -> None:
        self._profile, self._exact = profile, exact
        self._situation, self._first = graph.situation_of_choice(), graph.first_choice
        owner = np.array([graph.agents.index(agent) for agent, _ in graph.situations])[self._situation]
        self._scopes = np.column_stack([owner >= 0, owner[:, None] == np.arange(len(graph.agents))]) * 1.0
        self._scopes[self._situation < 0] = 0  # [choices, scopes]
        self._toward = exact.gradient[:, None] * self._scopes
        length = np.linalg.norm(self._toward, axis=0)
        self.flat = length <= _NEGLIGIBLE * np.abs(graph.reward).max()
        self._length = np.where(self.flat, np.nan, length)

    def measure(self, sample: Sample, advantage: Floats, batches: int, episodes: int) -> Moments:
        """One block's sums. The gradient of log softmax is 1 at the move, less the probabilities."""
        size = len(self._profile)
        taken = np.bincount(sample.batch * size + sample.choice, advantage / episodes, batches * size).reshape(-1, size)
        estimates = taken - self._profile * np.add.reduceat(taken, self._first, axis=1)[:, self._situation]
        squares = estimates**2 @ self._scopes
        cosines = estimates @ self._toward / self._length / np.sqrt(squares).clip(1e-300)
        exact = self._exact.advantage[sample.choice]
        rows = [np.bincount(sample.choice, x, size) @ self._scopes for x in (advantage**2, advantage * exact, exact**2)]
        counts = np.full(len(self.flat), batches)
        return Moments._make([counts, cosines.sum(0), squares.sum(0), *rows, estimates.sum(0)])

    def figures(self, blocks: list[Moments]) -> dict[str, Floats]:
        """[1 + blocks, scopes] for each figure: from all blocks, and then with each left out. NaN: undefined."""
        stacked = (np.array(field) for field in zip(*blocks, strict=True))
        sums = Moments(*(np.vstack([field.sum(0), field.sum(0) - field]) for field in stacked))
        with np.errstate(divide="ignore", invalid="ignore"):
            mean = sums.estimates / sums.batches[:, :1]
            along, raw_square = mean @ self._toward / self._length, mean**2 @ self._scopes
            variance = (sums.squares - sums.batches * raw_square).clip(0) / (sums.batches - 1)
            square = raw_square - variance / sums.batches  # or noise in the mean would pass for bias
            clear = square[0] > _CLEAR * variance[0] / sums.batches[0]
            square = np.where(clear & (square > 0) & ~self.flat, square, np.nan)
            fit = np.nan_to_num(sums.products.clip(0) ** 2 / (sums.own_squares * sums.exact_squares))
            return {
                "alignment": sums.cosines / sums.batches,
                "bias": 1 - along / np.sqrt(square),
                "scale": along / self._length,
                "noise": variance / square,
                "advantage_error": np.where(self.flat, np.nan, 1 - fit),
            }


def jackknife(values: Floats) -> tuple[float | None, tuple[float, float] | None]:
    """A figure and its 95% interval, from its value on all blocks and then with each left out."""
    from scipy.special import stdtrit

    whole, others = float(values[0]), values[1:]
    if not np.isfinite(values).all():
        return whole if np.isfinite(whole) else None, None
    reach = float(stdtrit(len(others) - 1, 0.975) * others.std() * np.sqrt(len(others) - 1))
    return whole, (whole - reach, whole + reach)
