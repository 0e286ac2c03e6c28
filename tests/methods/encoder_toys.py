"""Games with known answers, for the methods that encode sets of entities or histories."""

import random
from dataclasses import dataclass

import numpy as np

from sparring import Outcome, Steps, View
from sparring.games import ArrayGame


@dataclass
class Pursuit(ArrayGame):
    """One step, in which an agent gets 1 for heading to its nearest target. Random play gets 1/4."""

    players: int = 1
    targets: int = 3
    moves = ("east", "north", "west", "south")
    scoring = "team"
    worst_return = 0.0

    def __post_init__(self):
        self.name = f"pursuit-{self.players}-{self.targets}"
        self.agents = [f"p{seat}" for seat in range(self.players)]
        self.entities = (("self", 1, 1), ("targets", self.targets, 2), ("agents", self.players - 1, 2))

    def initial(self, seeds):
        return 2 * self.uniforms(seeds, 2 * (self.targets + self.players)).reshape(len(seeds), -1, 2)

    def features(self, states):
        offsets = states[:, None] - states[:, self.targets :, None]
        others = ~np.eye(self.players, self.targets + self.players, self.targets, bool)
        return np.insert(offsets[:, others].reshape(len(states), self.players, -1), 0, 1.0, -1)

    def advance(self, states, actions, seeds):
        offsets = states[:, None, : self.targets] - states[:, self.targets :, None]
        nearest = np.take_along_axis(offsets, (offsets**2).sum(-1).argmin(-1)[..., None, None], 2)[:, :, 0]
        right = np.concatenate([nearest, -nearest], -1).argmax(-1)
        return states, (actions == right).astype(float), np.ones(len(states), bool)


@dataclass
class Partner:
    """Each round pays 1 for matching a partner who plays A with probability 0.7 or 0.3. Its last move is shown."""

    rounds: int = 50
    terminates: bool = True
    name, agents, moves, worst_return = "partner", ("player",), ("A", "B"), 0.0

    def start(self, seed):
        return PartnerState(self, random.Random(seed))


class PartnerState:
    def __init__(self, game, rng):
        self.game, self.rng, self.left, self.last = game, rng, game.rounds, ""
        self.chance = rng.choice([0.7, 0.3])

    def to_act(self):
        return self.game.agents if self.left else ()

    def view(self, agent):
        features = float(self.last == "A"), float(self.last == "B")
        return View(observation=f"It played {self.last or 'nothing'}.", actions=self.game.moves, features=features)

    def step(self, actions):
        self.left, self.last = self.left - 1, "A" if self.rng.random() < self.chance else "B"
        ending = {"terminated" if self.game.terminates else "truncated": not self.left}
        return Outcome(rewards={"player": float(actions["player"] == self.last)}, **ending)


@dataclass
class Tastes(ArrayGame):
    """One state and two moves, of which the first is worth `first` more."""

    ticks: int = 50
    name, agents, moves, worst_return = "tastes", ("player",), ("first", "second"), 0.0

    def all_states(self):
        return np.zeros(1, np.int64)

    def initial(self, seeds):
        return np.zeros(len(seeds), np.int64)

    def features(self, states):
        return np.ones((len(states), 1, 1))

    def advance(self, states, actions, seeds):
        return states, np.zeros(actions.shape), np.zeros(len(states), bool)

    def reward_terms(self, states, actions):
        return {"first": actions == 0}


def two_experts(seed, episodes=(50, 50)):
    """A log of `Tastes` by logit experts, to whom the first move pays +2 and -2. `expert` says who played."""
    expert = np.repeat([0, 1], episodes).repeat(50)
    first = np.random.default_rng(seed).random(len(expert)) < 1 / (1 + np.exp(np.where(expert, 2, -2)))
    row, ones = np.arange(len(expert)), [[1.0]] * len(expert)
    columns = {"episode": row // 50, "reward": 0.0 * row, "action": np.where(first, "first", "second")}
    return Steps(columns | {"features": ones, "next_features": ones, "truncated": row % 50 == 49, "expert": expert})
