"""A team's reward from preferences, against closed forms."""

import numpy as np
import pandas as pd
import pytest
import torch

import sparring
from sparring import SparringError
from sparring.learn.algorithms.offline.marlhf import reward_loss, shaped, simulated
from sparring.learn.build import build_trainer
from sparring.learn.config import Config
from tests.networks.toys import assert_resumes_exactly


def episode(number, actions, **columns):
    """Both agents take each of these actions."""
    return [
        {"episode": number, "agent": agent, "features": [float(tick), 1.0], "action": action, **columns}
        for tick, action in enumerate(actions)
        for agent in "ab"
    ]


def three_in_four():
    """Two episodes share their first step, and one is preferred three times in four. A third has no label."""
    rows = episode(8, "xy", pair=None, preferred=None)
    for pair in range(4):
        rows += episode(2 * pair, "xx", pair=f"p{pair}", preferred=pair > 0)
        rows += episode(2 * pair + 1, "xy", pair=f"p{pair}", preferred=pair == 0)
    return rows


def recipe(rows, **learner):
    learner = {"kind": "marlhf", "gradient_steps": 1, **learner}
    return {"data": pd.DataFrame(rows), "policy": "network(hidden=[16])", "learner": learner}


@pytest.mark.parametrize(("smooth", "gap"), [(0, 1.0986), (0.1, 0.8768), (1, 0.3344)])
def test_the_gap_in_reward_is_the_closed_forms(smooth, gap):
    [role] = build_trainer(Config(**recipe(three_in_four(), smooth=smooth, fit_steps=200, fit_rate=0.02))).roles.trained
    metrics = role.learner.update(None)
    steps = role.learner.logged
    rewards = role.learner.rewards(steps)[steps.features[:, 0, 0] == 1]
    second = steps.action[steps.features[:, 0, 0] == 1, 0]
    assert (rewards[second == 0].mean() - rewards[second == 1].mean()).item() == pytest.approx(gap, abs=0.005)
    assert metrics["reward_accuracy"] == 0.75


def test_the_loss_is_that_of_a_plain_loop():
    episodes = {0: [0.5, -1, 2], 2: [1.0], 5: [0.0, 3]}
    pairs = [(0, 2), (5, 0)]
    preference = np.mean([np.log1p(np.exp(sum(episodes[b]) - sum(episodes[a]))) for a, b in pairs])
    roughness = np.mean([sum(np.diff(episodes[x]) ** 2) for pair in pairs for x in pair])
    rewards, owner = zip(*((reward, key) for key, own in episodes.items() for reward in own), strict=True)
    found = reward_loss(torch.tensor(rewards), torch.tensor(owner), torch.tensor(pairs), smooth=0.3)
    assert found.item() == pytest.approx(preference + 0.3 * roughness)


def test_an_action_that_the_log_seldom_has_is_charged():
    cloned = torch.tensor([[0.25, 0.2, 0.1, 0.01]] * 2).log()
    rewards = shaped(torch.tensor([3.0, 7.0]), cloned, torch.tensor(5), beta=10)
    added = np.array([1, 0, -6.9315, -10])
    assert rewards.numpy() == pytest.approx(np.stack([added, added + 2]), abs=1e-4)


def test_simulated_labels_follow_the_gap_in_return():
    pairs = simulated(torch.tensor([0.0, 1, 10]), 20_000, torch.Generator().manual_seed(0)).tolist()
    wins, losses = pairs.count([1, 0]), pairs.count([0, 1])
    assert wins / (wins + losses) == pytest.approx(0.7311, abs=0.02)  # sigmoid(1)


def test_labels_alone_decide_what_the_team_does_and_it_resumes_exactly(tmp_path):
    """The rewards in the log say the opposite."""
    rows = [row | {"reward": float(row["action"] == "y")} for row in three_in_four()]
    table = recipe(rows, beta=0, fit_steps=30, fit_rate=0.02, gradient_steps=10, learning_rate=0.02, batch_size=16)
    run = assert_resumes_exactly(tmp_path, table | {"updates": 4})
    view = sparring.View(observation="", actions=("x", "y"), features=(1, 1))
    assert [x.action for x in run.policy.act([sparring.Request(view=view, agent=agent) for agent in "ab"])] == ["x"] * 2


def test_held_out_pairs_measure_the_reward_model(tmp_path):
    rows = [row | {"preferred": row["episode"] % 2 == 0} for row in three_in_four() if row["pair"]]
    table = recipe(rows, fit_steps=10)
    run = sparring.train(table | {"updates": 1, "data": {"path": table["data"], "held_out": 0.25}}, out=tmp_path)
    assert run.metrics["held_out_accuracy"] == 1


def test_lone_deviations_that_the_log_lacks_are_named(caplog):
    build_trainer(Config(**recipe(three_in_four())))
    assert "lacks 4 ways for one agent to deviate from the team's usual actions, such as a playing y" in caplog.text
    caplog.clear()
    build_trainer(Config(game="two-step", data={"policy": "random"}, policy="network", learner="marlhf"))
    assert "deviate" not in caplog.text


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (episode(0, "xy") + episode(1, "xx"), "needs preferences"),
        (episode(0, "xy", pair=1, preferred=True) + episode(1, "xx", pair=1, preferred=True), "one is preferred"),
        (episode(0, "xy", pair=None, preferred=True), "No episode to learn from has a `pair`"),
    ],
)
def test_bad_labels_are_refused_before_the_run(rows, message):
    with pytest.raises(SparringError, match=message):
        build_trainer(Config(**recipe(rows)))


@pytest.mark.slow
def test_the_recipe_finds_the_best_joint_plan(tmp_path):
    assert sparring.train("marlhf", out=tmp_path).metrics["score"] == 8
