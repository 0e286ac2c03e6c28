import numpy as np
import pytest
import torch

import sparring
from sparring import SparringError
from tests.networks.test_iql import pulls
from tests.networks.toys import ONE_STATE, Arms, Parabola, recipe, trained

FLOW = {"kind": "flow-network", "hidden": [16]}
QUICK = {"kind": "fql", "learning_rate": {"start": 0.03, "end": 0.001}, "target_rate": 0.5, "batch_size": 64}


@pytest.mark.parametrize(
    ("settings", "shift"), [({"imitation_coef": 5}, 2 / 10), ({"imitation_coef": 1, "normalize_q": True}, 1 / 10)]
)
def test_a_linear_q_shifts_the_flow_by_k_over_twice_the_weight(tmp_path, settings, shift):
    """Q = 10 + 2 a. Divided by its size, its slope is about 0.2."""
    log, learner = pulls([([move], 0) for move in np.linspace(-0.4, 0.4, 50)]), QUICK | settings | {"flow_steps": 3}
    learner = trained(
        tmp_path, Parabola(), learner | {"learning_rate": 0.01}, data={"path": log}, policy=FLOW, updates=0
    )
    learner.critic.forward = lambda features, seat, action: 10 + 2 * action[None, :, 0]
    for _ in range(100):
        learner.fit_actor(learner.batch())
    batch, noise = learner.batch(), torch.linspace(-0.5, 0.5, 64)[:, None]
    moved = learner.policy.generate(batch.features, batch.seat, noise) - learner.carried(batch, noise)
    assert moved.mean().item() == pytest.approx(shift, abs=0.03)


def test_both_modes_are_kept(tmp_path):
    """One mode can get through often or go both ways, but not both: centred, it gets through a third of the time."""
    settings = {"updates": 7, "data.episodes": 400, "evaluate.every": 0, "learner.learning_rate.start": 0.01}
    run = sparring.train("two-modes-fql", out=tmp_path, settings=settings | {"learner.batch_size": 128})
    steps = sparring.play("two-modes", run.path, episodes=400).steps
    assert steps["reward"].mean() > 0.6
    assert np.mean([move > 0 for [move] in steps["action"]]) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(("end", "value"), [("terminated", 1), ("truncated", 2)])
def test_it_bootstraps_only_on_truncation(tmp_path, end, value):
    log = pulls([([move], 1) for move in np.linspace(-1, 1, 9)], **{end: True})
    learner = QUICK | {"gamma": 0.5, "flow_steps": 1, "gradient_steps": 25}
    critic = trained(tmp_path, None, learner, data={"path": log}, policy=FLOW, updates=3).critic
    assert critic(*ONE_STATE, torch.zeros(1, 1)).mean().item() == pytest.approx(value, rel=0.03)


@pytest.mark.parametrize(
    ("game", "learner", "settings", "message"),
    [
        (Parabola(), "fql", {"policy": "network"}, "Set policy=flow-network"),
        (Arms(), "fql", {}, "these are listed"),
        (Parabola(), "iql", {}, "a flow-network has none. Use fql"),
        (Parabola(), "fql", {"data": {"policy": "random", "episodes": 4, "held_out": 0.5}}, "Set data.held_out=0"),
    ],
)
def test_what_does_not_go_together(tmp_path, game, learner, settings, message):
    usual = {"policy": FLOW, "data": {"policy": "random", "episodes": 4}}
    with pytest.raises(SparringError, match=message):
        sparring.train(recipe(game, learner, **usual | settings), out=tmp_path)
