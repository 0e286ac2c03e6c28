from collections.abc import Iterator
from random import Random

import numpy as np
from pydantic import NonNegativeFloat
from pydantic.dataclasses import dataclass

from sparring.arena.schedulers.base import Tally
from sparring.core.registry import STRICT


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


class Uniform:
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
