"""Sequential Monte Carlo at test time over the episodes that a base policy would play."""

import dataclasses
from collections.abc import Sequence
from itertools import count
from random import Random
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.errors import SparringError
from sparring.core.registry import STRICT
from sparring.core.seeding import derive, pick
from sparring.play.tree_search import Node
from sparring.steer.scorer import ScorerInfo
from sparring.steer.searching import Search, Searching


class Particle(NamedTuple):
    """A point of an episode, the agent's actions up to it, and the potential that its weight is counted from."""

    node: Node
    actions: int = 0
    since: float = 0.0


@dataclasses.dataclass
class Swarm:
    search: Search
    particles: list[Particle]

    @property
    def going(self) -> bool:
        return not all(x.node.ended for x in self.particles)


@dataclass(kw_only=True, eq=False, config=STRICT)
class Particles(Searching):
    """Agentic Monte Carlo: plays n episodes ahead, drops the poor ones and copies the good ones, then follows the best.

        potential = reward so far + V(view)
        weights = softmax(gain in potential since the last resampling / kl_coef)

    V is the `values` of the `scorer`. Without a scorer nothing is resampled, which is best-of-n whole episodes.

    Paper: arXiv:2606.05296.
    Follows: the authors' code but for `accumulate`. `final = "weight"` is ours.

    Attributes:
        n: The particles. With 1 it is its base.
        kl_coef: The paper's beta. The lower, the more a better potential counts.
        resample_at: Resample after so many of the agent's actions, as in [4, 12]. By default it checks after every
            action, and resamples if 1 / sum(weights^2) < threshold * n.
        accumulate: Keep the gains of checks that did not resample. The authors' code drops them.
        final: Follow the particle with the highest `reward`, or one drawn by `weight`. As n grows, that is a draw from
            base(episode) * exp(return / kl_coef), whatever V is.
    """

    n: PositiveInt = 15
    kl_coef: PositiveFloat = 0.1
    resample_at: list[PositiveInt] | None = None
    threshold: Annotated[float, Field(ge=0, le=1)] = 0.5
    accumulate: bool = True
    final: Literal["reward", "weight"] = "reward"

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.resample_at or self.scorer is not None) and not ScorerInfo(self.scorer).values:
            raise SparringError(
                "To resample, particles needs a `scorer` that has `values`, such as exact-q. With one that only ranks "
                "actions, use best-of-n or tree-search."
            )

    def search(self, searches: Sequence[Search]) -> None:
        self.plant(searches, self.n)
        swarms = [Swarm(search, [*map(Particle, search.roots)]) for search in searches]
        adaptive = self.resample_at is None and self.scorer is not None
        for step in count(1) if adaptive else sorted({*(self.resample_at or ())}):
            self._play(swarms, step)
            going = [swarm for swarm in swarms if swarm.going]
            if not going:
                break
            potential = self.worth([(swarm.search, x.node) for swarm in going for x in swarm.particles])
            for swarm in going:
                seed = derive(swarm.search.request.seed, "resample", step)
                swarm.particles = self.check(swarm.particles, [potential[x.node] for x in swarm.particles], seed)
        self._play(swarms, self.max_turns)
        for swarm in swarms:
            if swarm.particles:
                swarm.search.take(self._final(swarm))

    def check(self, particles: Sequence[Particle], potentials: Sequence[float], seed: int) -> list[Particle]:
        """The particles that go on from one check."""
        chances = weights(particles, potentials, self.kl_coef)
        anew = [x._replace(since=potential) for x, potential in zip(particles, potentials, strict=True)]
        if self.resample_at is None and 1 / sum(x * x for x in chances) >= self.threshold * self.n - 1e-9:
            return [*particles] if self.accumulate else anew
        return Random(seed).choices(anew, chances, k=self.n)

    def _play(self, swarms: Sequence[Swarm], actions: int) -> None:
        """Until each particle has made so many actions, or has ended. One that fails drops out."""

        def is_behind(particle: Particle) -> bool:
            return particle.actions < actions and not particle.node.ended

        while behind := [x for swarm in swarms for x in swarm.particles if is_behind(x)]:
            lines = iter(self.explorer.roll_out([x.node for x in behind], [actions - x.actions for x in behind]))
            for swarm in swarms:
                before, swarm.particles = swarm.particles, []
                for x in before:
                    if not is_behind(x):
                        swarm.particles.append(x)
                    elif (line := next(lines)) and (chain := x.node.follow(line)):
                        swarm.particles.append(Particle(chain[-1], x.actions + len(chain), x.since))

    def _final(self, swarm: Swarm) -> Node:
        ends = [x.node for x in swarm.particles]
        if self.final == "reward":
            return max(ends, key=lambda end: (end.earned, end.line.outcome != "forfeit"))
        chances = weights(swarm.particles, [end.earned for end in ends], self.kl_coef)
        return ends[pick(chances, swarm.search.request.seed, "final")]


def weights(particles: Sequence[Particle], potentials: Sequence[float], kl_coef: float) -> list[float]:
    gains = np.subtract(potentials, [x.since for x in particles])
    unscaled = np.exp((gains - gains.max()) / kl_coef)
    return (unscaled / unscaled.sum()).tolist()
