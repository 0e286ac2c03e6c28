from collections.abc import Iterator

import numpy as np
from pydantic import NonNegativeFloat
from pydantic.dataclasses import dataclass

from sparring.arena.schedules.tally import Tally
from sparring.catalogue import STRICT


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
