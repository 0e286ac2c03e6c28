"""Makes a log of `two-modes` in which the gap on the right is unsafe."""

from collections.abc import Sequence
from random import Random

from sparring import Decision, Request


class Driver:
    """Aims at either gap, and records each move's `margin`."""

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        moves = [draw.gauss(draw.choice([-0.5, 0.5]), 0.05) for draw in (Random(x.seed) for x in requests)]
        return [Decision((move,), columns={"margin": 1.0 if abs(move - 0.5) <= 0.15 else -1.0}) for move in moves]
