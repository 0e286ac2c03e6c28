"""Vector rewards, and DQN. Each side has the best of three learning rates, a factor of 3 apart."""

import numpy as np

import sparring
from claims import Claim
from sparring.games.wrappers.weighted import hypervolume

GEMS = {"kind": "weighted", "base": "mini-gems(ticks=10)", "episodes": 32}
GRID = [[x, 1 - x] for x in (0, 0.25, 0.5, 0.75, 1)]


def final(recipe, seed, folder, small, rate, settings):
    """The metrics of the last update."""
    common = {"seed": seed, "evaluate.every": 1000, "learner.learning_rate": {"start": rate, "end": 0}}
    brief = {"updates": 2, "episodes": 4, "learner.gradient_steps": 1} if small else {}
    return sparring.train(recipe, out=folder, settings=common | settings | brief).metrics


def mo_mix(seed, folder, small, rate=0.003):
    game = GEMS | {"grid": len(GRID) - 1, "episodes": 1 if small else 32}
    return final("mini-gems-mo-mix", seed, folder, small, rate, {"game": game})["hypervolume"]


def one_for_each_weight(seed, folder, small, rate=0.01):
    """The same recipe, with as many updates, each of a fifth of the episodes and the gradient steps."""
    points, share = [], {"episodes": 26, "learner.gradient_steps": 5, "learner.buffer": 1000}
    for index, weights in enumerate(GRID):
        game = GEMS | {"weights": [weights], "episodes": 1 if small else 32}
        settings = {"game": game, "policy.kind": "network", "learner.kind": "qmix", **share}
        metrics = final("mini-gems-mo-mix", seed, folder / str(index), small, rate, settings)
        points.append([metrics["front/0/own_gem"], metrics["front/0/purple"]])
    return hypervolume(np.array(points))


def composed(rule, rate):
    def side(seed, folder, small):
        game = GEMS | {"per_agent": True, "pooled": True, "episodes": 1 if small else 32}
        return final("mini-gems-ma-usfa", seed, folder, small, rate, {"game": game, "policy.rule": rule})["score"]

    return side


def dqn(seed, folder, small, rate=0.003):
    return final("cartpole-dqn", seed, folder, small, rate, {"updates": 80})["score"]


def without_replay(seed, folder, small, rate=0.003):
    """It keeps only the latest batch, and its target network is the network itself."""
    settings = {"updates": 80, "learner.buffer": 128, "learner.target_rate": 1}
    return final("cartpole-dqn", seed, folder, small, rate, settings)["score"]


CLAIMS = [
    Claim(
        "`mo-mix`", "`vdn`, once for each weight", "`weighted:mini-gems`", "hypervolume", mo_mix, one_for_each_weight
    ),
    Claim(
        "`ma-usfa`",
        "the rule `independent`",
        "`weighted:mini-gems`",
        "return",
        composed("composer", 0.03),
        composed("independent", 0.01),
    ),
    Claim("`dqn`", "no replay buffer or target network", "CartPole", "return", dqn, without_replay),
]
