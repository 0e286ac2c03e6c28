"""SMAA, a selfish player of `shared-arms` that learns within an episode."""

from collections.abc import Sequence
from math import log
from random import Random
from typing import Any, NamedTuple

from pydantic import NonNegativeFloat
from pydantic.dataclasses import dataclass

from sparring.core.errors import SparringError
from sparring.core.registry import STRICT
from sparring.games.matrix.shared_arms import SharedArms
from sparring.policies import Decision, Request


class _Memory(NamedTuple):
    """Never changed in place, so that an episode can be branched."""

    pulls: Sequence[int]
    means: Sequence[float]
    options: Sequence[tuple[int, Sequence[int]]] = ()  # for each place: its arm, and those that may be tried instead


def equilibrium(means: Sequence[float], players: int) -> tuple[list[int], float, int]:
    """The arm of each of the players' places in order, the smallest share, and the last place that gets it."""
    shares = [(mean / count, arm) for arm, mean in enumerate(means) for count in range(1, players + 1)]
    taken = sorted(shares, reverse=True)[:players]
    (share, poorest), places = taken[-1], sorted(arm for _, arm in taken)
    return places, share, places.index(poorest) + places.count(poorest) - 1


def bernoulli_kl(p: float, q: float) -> float:
    p, q = (min(max(x, 1e-9), 1 - 1e-9) for x in (p, q))
    return p * log(p / q) + (1 - p) * log((1 - p) / (1 - q))


@dataclass(frozen=True, kw_only=True, config=STRICT)
class SMAA:
    """Selfish players of `shared-arms` learn the arms' means in one episode, and take turns in their equilibrium.

    Each pulls every arm once, and then at random until the round t is a multiple of the N players. Every N rounds it
    lists by arm the N largest of its own estimates of mean / m, for m = 1 .. N, whose smallest is z. Player j takes
    place (j + t) mod N. On the last place that gets z, half of the time it tries an arm without players that has

        pulls * KL(mean, z) <= beta * (ln(t + 1) + 4 ln ln(t + 1))

    Paper: arXiv:2305.19158.
    Follows: the authors' code, in which a player knows N and its own number. Clipping the means in the KL is ours.

    Attributes:
        beta: The larger it is, the longer arms are tried.
    """

    beta: NonNegativeFloat = 0.1
    game: Any = None

    batch_invariant = True

    def __post_init__(self) -> None:
        if not isinstance(self.game, SharedArms):
            raise SparringError("smaa plays shared-arms, and must be told its players: load_policy('smaa', game).")

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        return [self._decide(request) for request in requests]

    def _decide(self, request: Request) -> Decision:
        (*pulled, paid, _), players = request.view.features, self.game.players
        pulls, means, options = request.memory or _Memory([0] * len(pulled), [0.0] * len(pulled))
        pulls = [count + int(now) for count, now in zip(pulls, pulled, strict=True)]
        means = [x + (paid - x) / count if now else x for x, count, now in zip(means, pulls, pulled, strict=True)]
        t = sum(pulls)
        if t >= len(pulls) and t % players == 0:
            places, share, last = equilibrium(means, players)
            bound = self.beta * (log(t + 1) + 4 * log(log(t + 1)))
            spare = [k for k, x in enumerate(means) if k not in places and pulls[k] * bernoulli_kl(x, share) <= bound]
            options = [(arm, spare if place == last else ()) for place, arm in enumerate(places)]
        if options:
            arm, others = options[(self.game.agents.index(request.agent) + t) % players]
            if others and (luck := Random(request.seed)).random() < 0.5:
                arm = luck.choice(others)
        else:
            arm = t if t < len(pulls) else Random(request.seed).randrange(len(pulls))
        return Decision(self.game.moves[arm], memory=_Memory(pulls, means, options))
