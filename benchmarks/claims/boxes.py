"""Continuous actions, with a log to start from: `e2o`, `arsq` and `maq`."""

from functools import partial
from statistics import fmean

import numpy as np

import sparring
from claims import Claim
from tests.methods.boxes import PenaltyBox, SeparateDimensions, Stroller, Walk

STROLLER = "tests.methods.boxes:Stroller"
SAC = {"learning_rate": 0.01, "entropy_coef": 0.1, "batch_size": 64, "target_rate": 0.1, "warmup": 0}
NETWORK = {"kind": "network", "hidden": [32, 32], "temperature": 0}
_MEASURED = {}  # two claims share the runs of `maq`


def train(recipe, seed, folder, small):
    brief = {"learner.gradient_steps": 1, "data.episodes": 4} if small else {}
    settings = {key: value for key, value in brief.items() if key.partition(".")[0] in recipe}
    return sparring.train(
        {"seed": seed, "steps_every": 0, "evaluate": {"every": 0}} | recipe, out=folder, settings=settings
    )


def fine_tuned(changes, seed, folder, small):
    learner = SAC | {"kind": "e2o", "offline_updates": 4, "gradient_steps": 40} | changes
    recipe = {"game": Walk(), "data": {"policy": STROLLER, "episodes": 20}, "policy": NETWORK, "learner": learner}
    run = train(recipe | {"updates": 12, "episodes": 2, "evaluate": {"every": 1, "episodes": 10}}, seed, folder, small)
    return fmean(row["score"] for row in run.history[5:])


def from_random_play(kind, levels, seed, folder, small):
    policy = {
        "kind": kind,
        "hidden": [64],
        "activation": "silu",
        "bins": 3,
        "levels": levels,
        "alpha": 1,
        "temperature": 0,
    }
    learner = {"kind": "arsq", "plays": False, "imitation_coef": 0, "learning_rate": {"start": 0.05, "end": 0.001}}
    recipe = {
        "game": PenaltyBox(),
        "data": {"policy": "random", "episodes": 1000},
        "policy": policy,
        "learner": learner,
    }
    run = train(recipe | {"updates": 6}, seed, folder, small)
    return sparring.play(PenaltyBox(), run.policy, episodes=1).returns["p0"]


def walked(in_macros, seed, folder, small):
    """The play of `sac`, after 600 gradient steps in all. Over macros, 200 of those go to the codebook."""
    data, learner = {"policy": STROLLER, "episodes": 50}, SAC | {"kind": "sac"}
    recipe = {"game": Walk(), "policy": NETWORK, "updates": 10, "episodes": 4}
    if not in_macros:
        policy = train(recipe | {"data": data, "learner": learner | {"gradient_steps": 60}}, seed, folder, small).policy
    else:
        sizes, codebook = {"codes": 8, "length": 3}, folder / "codebook"
        first = {"policy": {"kind": "codebook-network", "hidden": [32, 32], **sizes}, "data": data, "updates": 4}
        train(recipe | first | {"learner": {"kind": "maq", "learning_rate": 0.01}}, seed, codebook, small)
        game = {"kind": "macro", "base": Walk(), "decoder": str(codebook), **sizes}
        learner |= {"gradient_steps": 40, "learning_rate": 3e-3}  # each side has the better of the same two rates
        run = train(recipe | {"game": game, "learner": learner}, seed, folder / "sac", small)
        policy = {"kind": str(codebook), "picker": str(run.path)}
    return sparring.play(Walk(), policy, episodes=20, seed=seed)


def likeness_and_return(in_macros, seed, folder, small):
    if (in_macros, seed, small) not in _MEASURED:
        played, shown = walked(in_macros, seed, folder, small), sparring.play(Walk(), Stroller(), episodes=100)
        own, theirs = (actions_of(x.steps) for x in (played, shown))
        distance = np.sqrt(np.square(own[:, None] - theirs).mean(-1)).min(1).mean()
        _MEASURED[in_macros, seed, small] = distance, played.returns["p0"]
    return _MEASURED[in_macros, seed, small]


def actions_of(steps):
    """[episodes, ticks * 2]"""
    rows = sorted(steps.rows(), key=lambda row: (row["episode"], row["turn"]))
    return np.array([row["action"] for row in rows]).reshape(-1, 2 * Walk.ticks)


def maq_sides(index):
    return [lambda *given, ours=ours: likeness_and_return(ours, *given)[index] for ours in (True, False)]


CLAIMS = [
    Claim(
        "`e2o`",
        "`sac`, offline first too",
        "a walk in a plane, from 20 roundabout ones",
        "mean return online",
        partial(fine_tuned, {}),
        partial(fine_tuned, {"critics": 2, "candidates": 1, "distrust": 0}),
    ),
    *(
        Claim(
            "`arsq`",
            "a separate value for each dimension",
            f"`penalty` as a box with `levels={levels}`, from random play",
            "greedy return",
            partial(from_random_play, "autoregressive-network", levels),
            partial(from_random_play, SeparateDimensions, levels),
        )
        for levels in (1, 2)  # a second level sees both coarse choices, and so can tell the pairs apart
    ),
    Claim(
        "`maq` under `sac`",
        "`sac` with the same data",
        "a walk in a plane, from 50 roundabout ones",
        "distance from the demonstrator's actions",
        *maq_sides(0),
        lower_is_better=True,
    ),
    Claim("`maq` under `sac`", "`sac` with the same data", "the same runs", "return", *maq_sides(1)),
]
