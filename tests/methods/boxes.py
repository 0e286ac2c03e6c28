"""Games with continuous actions, and players of them, for the checks of `e2o`, `arsq` and `maq`."""

from dataclasses import dataclass

import numpy as np
import torch
from pydantic.dataclasses import dataclass as with_settings

from sparring import Decision
from sparring.games import ArrayGame, Box
from sparring.learn.algorithms.online.arsq import AutoregressiveNetwork
from tests.networks.toys import Arms


@dataclass
class PenaltyBox(Arms):
    """The table of `penalty`, where the thirds of two sides of a box stand for the two agents' moves."""

    name = "penalty-box"

    def __post_init__(self):
        self.agents, self.box = ["p0"], Box([-1, -1], [1, 1])

    def advance(self, states, actions, seeds):
        lowest = (actions < -1 / 3).sum(-1)
        return states, np.array([0.0, -12.0, 8.0])[lowest], np.ones(len(states), bool)


@with_settings(kw_only=True, eq=False)
class SeparateDimensions(AutoregressiveNetwork):
    """A separate value for each dimension: no head sees the other choices of its own level."""

    def middles(self, chosen):
        size = len(self.layout.box)
        return super().middles(chosen)[:, torch.arange(chosen.shape[1] + 1) // size * size]


@dataclass
class Walk(ArrayGame):
    """Twelve steps in a plane, from near (-1, 0). Each costs the distance from (1, 0) that is left after it."""

    name = "walk"
    agents = ("p0",)
    box = Box([-1, -1], [1, 1])
    ticks = 12
    worst_return = -100.0

    def initial(self, seeds):
        return np.column_stack([0.2 * self.uniforms(seeds, 2) - [1.1, 0.1], np.zeros(len(seeds))])

    def features(self, states):
        return states[:, None] / [1, 1, self.ticks]

    def advance(self, states, actions, seeds):
        states = states + np.column_stack([0.3 * actions[:, 0], np.ones(len(states))])
        return states, -np.hypot(states[:, :1] - 1, states[:, 1:2]), states[:, 2] == self.ticks


class Stroller:
    """Walks to the goal in an arc to the left or the right, at a pace of its own, and with an unsteady hand."""

    def act(self, requests):
        return [self.decide(request, np.random.default_rng(request.seed)) for request in requests]

    def decide(self, request, rng):
        bend, pace = request.memory or (rng.choice([-0.7, 0.7]), rng.uniform(0.4, 0.9))
        way = (1 - complex(*request.view.features[:2])) / 0.3
        step = way * min(1, pace / abs(way)) * np.exp(1j * bend)
        action = np.clip(rng.normal([step.real, step.imag], 0.1), -1, 1)
        return Decision(tuple(action.tolist()), memory=(bend, pace))
