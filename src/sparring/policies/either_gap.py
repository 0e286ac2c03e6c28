from collections.abc import Sequence
from statistics import NormalDist

from sparring.games.arrays.two_modes import GAP
from sparring.policies.interface import Decision, Request
from sparring.seeds import uniform

_AIM = NormalDist(GAP, 0.05)


class EitherGap:
    """The bot of `two-modes`: it tosses a coin for a gap, and aims with a little noise."""

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        sides = [1 if uniform(request.seed, "side") < 0.5 else -1 for request in requests]
        return [Decision((x * _AIM.inv_cdf(uniform(r.seed, "aim")),)) for r, x in zip(requests, sides, strict=True)]
