"""The methods that encode sets of entities or histories. Both sides of a claim have the same settings."""

from functools import partial

import numpy as np

import sparring
from claims import Claim
from sparring.runs import Run
from tests.methods.encoder_toys import Partner, Pursuit, Tastes, two_experts

SET = {"kind": "set-network", "hidden": [32]}


def final_score(game, policy, learner, updates, episodes, judged, seed, folder, small, per=1):
    updates, judged = (2, 4) if small else (updates, judged)
    recipe = {"game": game, "policy": policy, "learner": learner, "updates": updates, "episodes": episodes}
    quiet = {"steps_every": 0, "checkpoint_every": updates, "evaluate": {"every": updates, "episodes": judged}}
    return sparring.train(recipe | quiet, out=folder, seed=seed).metrics["score"] / per


def sac(policy):
    learner = "set-sac(learning_rate=0.01, gradient_steps=10, batch_size=128)"
    return partial(final_score, Pursuit(targets=4), policy | {"temperature": 0}, learner, 30, 64, 2000)


def refil(weight):
    learner = f"refil(weight={weight}, learning_rate=0.005, gradient_steps=10, batch_size=64)"
    return partial(final_score, Pursuit(players=3, targets=2), SET, learner, 20, 128, 1000)


def ppo(kind, policy, **more):
    learner = {"kind": kind, "learning_rate": 0.01, "gamma": 0, "epochs": 4, "batch_size": 200, **more}
    return partial(final_score, Partner(), {"kind": policy, "hidden": [16]}, learner, 15, 16, 100, per=50)


def reward_error(learner, seed, folder, small):
    """For each episode, the error of the weight that was fitted to it."""
    data, updates = two_experts(seed, (4, 4) if small else (50, 50)), 1 if small else 8
    recipe = {"game": Tastes(), "policy": "trainable-table", "learner": learner, "data": {"path": data}}
    sparring.train(recipe | {"updates": updates, "evaluate": {"every": 0}}, out=folder, seed=seed)
    fitted = np.array([term["weight"] for term in Run(folder).read_reward()[1]["weights"]])
    if len(fitted) > 1:
        (data,) = map(sparring.Steps.read, (folder / "steps").iterdir())
        fitted = fitted[data["intention"]]
    return np.abs(fitted - np.where(data["expert"], -2, 2)).mean()


CLAIMS = [
    Claim(
        "`set-sac`",
        "the same on a `network`",
        "head for the nearest of 4 targets",
        "share of right moves",
        sac(SET),
        sac({"kind": "network"}),
    ),
    Claim(
        "`refil`",
        "`qmix` with the same attention",
        "3 agents, each heads for the nearer of 2 targets",
        "share of right moves",
        refil(0.5),
        refil(0),
    ),
    Claim(
        "`clam`",
        "`ppo`",
        "match a partner of unknown bias",
        "reward for each round",
        ppo("clam", "history-network", encoder_batch=64),
        ppo("ppo", "network"),
    ),
    Claim(
        "`comi-irl`",
        "one `equilibrium-fit`",
        "a log of two experts with opposite rewards",
        "error of the reward",
        partial(reward_error, "comi-irl(inverse=equilibrium-fit)"),
        partial(reward_error, "equilibrium-fit"),
        lower_is_better=True,
    ),
]
