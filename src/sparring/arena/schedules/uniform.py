from collections.abc import Iterator
from random import Random

from sparring.arena.schedules.tally import Tally


class Uniform:
    """Any pair, at random: the baseline for the others.

    Paper: active evaluation, arXiv:2601.07651.
    Follows: our own reading.
    """

    def __call__(self, tally: Tally, seed: int) -> Iterator[tuple[int, int]]:
        pairs, draw = list(zip(*(side.tolist() for side in tally.pairs()), strict=True)), Random(seed)
        while True:
            yield draw.choice(pairs)
