"""Games with known answers, and what the tests of all learners for networks share."""

import os
import signal
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import sparring
from sparring import Interrupted
from sparring.games import ArrayGame, Box
from sparring.learn.build import build_trainer
from sparring.learn.config import configure
from tests.helpers import run_contents


@dataclass
class Arms(ArrayGame):
    """One state, in which each agent's move pays its own entry of `pays`. It `terminates`, or is cut after `ticks`."""

    pays: tuple = (1.0, 0.0, -1.0)
    terminates: bool = True
    ticks: int = 1
    players: int = 1
    name = "arms"
    worst_return = -100.0

    def __post_init__(self):
        self.agents, self.moves = [f"p{seat}" for seat in range(self.players)], "abcdefgh"[: len(self.pays)]

    def initial(self, seeds):
        return np.zeros((len(seeds), 1))

    def features(self, states):
        return np.ones((len(states), self.players, 1))

    def advance(self, states, actions, seeds):
        return states, np.array(self.pays)[actions], np.full(len(states), self.terminates)


@dataclass
class Parabola(Arms):
    """The same with one number as the action, which pays `top - steepness * (action - best)^2`."""

    best: float = 0.3
    steepness: float = 1.0
    top: float = 0.0
    bound: float = 1.0
    name = "parabola"

    def __post_init__(self):
        self.agents, self.box = [f"p{seat}" for seat in range(self.players)], Box([-self.bound], [self.bound])

    def advance(self, states, actions, seeds):
        rewards = self.top - self.steepness * (actions[..., 0] - self.best) ** 2
        return states, rewards, np.full(len(states), self.terminates)


ONE_STATE = torch.ones(1, 1), torch.zeros(1, dtype=torch.int64)  # the features and the seat


def recipe(game, learner, **settings):
    small = {"policy": {"kind": "network", "hidden": [16]}, "episodes": 64, "steps_every": 0, "evaluate": {"every": 0}}
    return small | ({"game": game} if game else {}) | {"learner": learner, **settings}


def trained(path, game, learner, **settings):
    """The learner after a run. It has its `policy`."""
    run = sparring.train(recipe(game, learner, **settings), out=path, force=True)
    folder = sparring.runs.Run(run.path)
    return build_trainer(configure(folder.config(), {}, ""), folder.checkpoint()).roles.trained[0].learner


def assert_resumes_exactly(path, recipe, settings=None):
    """It is stopped after update 2, and moved."""
    whole = sparring.train(recipe, out=path / "whole", settings=settings)

    def stop(row, updates):
        if row["update"] == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(Interrupted, match="Saved update 2"):
        sparring.train(recipe, out=path / "stopped", settings=settings, progress=stop)
    (path / "stopped").rename(path / "moved")
    assert run_contents(sparring.train(resume=path / "moved").path) == run_contents(whole.path)
    return whole
