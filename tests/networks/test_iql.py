import pytest
import torch

import sparring
from sparring.learn.algorithms.offline.iql import critic_loss
from tests.helpers import reference_cases
from tests.networks.toys import ONE_STATE, Arms, Parabola, recipe, trained

QUICK = {"kind": "iql", "learning_rate": {"start": 0.03, "end": 0.001}, "target_rate": 0.5, "gradient_steps": 30}
SETTLED = QUICK | {"learning_rate": {"start": 0.02, "end": 0.002}, "gradient_steps": 60}  # the actor trails the values


def pulls(pays, **columns):
    """Each (move, reward) is an episode in the one state."""
    shared = {"features": [1.0], "next_features": [1.0], **columns}
    return [{"episode": index, "action": move, "reward": pay, **shared} for index, (move, pay) in enumerate(pays)]


def probs(learner):
    head = learner.policy.head(*ONE_STATE, torch.ones(1, len(learner.layout.actions), dtype=torch.bool))
    return head.probs(1.0)[0].tolist()


def test_the_authors_robust_loss():
    for case in reference_cases("value/riql"):
        loss = critic_loss(torch.tensor(case["input"]["diff"], dtype=torch.float64), case["params"]["sigma"])
        assert loss.tolist() == pytest.approx(case["expected"]["loss"])


def test_the_robust_loss_is_hubers_divided_by_its_threshold():
    assert critic_loss(torch.tensor([2.0, -10.0]), 0.5).tolist() == [0.5, 8]


@pytest.mark.parametrize(
    ("settings", "value", "better"),
    [({}, 0.7, 0.9526), ({"expectile": 0.5, "beta": 0}, 0.5, 0.5), ({"max_weight": 1}, 0.7, 0.8909)],
    ids=["default", "cloning", "capped"],
)
def test_two_arms_and_one_that_the_log_never_pulls(tmp_path, settings, value, better):
    log = pulls([("a", 0), ("b", 1)])
    learner = trained(tmp_path, Arms(pays=(0.0, 1.0, 9.0)), SETTLED | settings, data={"path": log}, updates=4)
    assert learner.value(*ONE_STATE).item() == pytest.approx(value, abs=0.02)
    assert probs(learner) == pytest.approx([1 - better, better, 0], abs=0.015)


@pytest.mark.parametrize(("end", "value"), [("terminated", 0.7), ("truncated", 1.4)])
def test_it_bootstraps_only_on_truncation(tmp_path, end, value):
    log = pulls([("a", 0), ("b", 1)], **{end: True})
    learner = trained(tmp_path, None, QUICK | {"gamma": 0.5}, data={"path": log}, updates=4)
    assert learner.value(*ONE_STATE).item() == pytest.approx(value, abs=0.04)


@pytest.mark.parametrize(("kind", "value"), [("iql", 10), ("riql", 1 / 9)])
def test_one_wild_reward_in_ten(tmp_path, kind, value):
    log, learner = pulls([("a", 0)] * 9 + [("a", 100)]), QUICK | {"kind": kind, "batch_size": 1024}
    q = trained(tmp_path, None, learner, data={"path": log}, updates=4).critic(*ONE_STATE).flatten()
    assert q.tolist() == pytest.approx([value] * (5 if kind == "riql" else 2), rel=0.06)


@pytest.mark.parametrize(("quantile", "value"), [(0, 1), (0.25, 2), (0.875, 7)])
def test_the_value_follows_a_quantile_of_the_critics(tmp_path, quantile, value):
    settings = QUICK | {"critics": 5, "quantile": quantile, "target_rate": 0, "batch_size": 1, "learning_rate": 0.03}
    learner = trained(tmp_path, None, settings, data={"path": pulls([("a", 0)])}, updates=0)
    learner.target.forward = lambda *_: torch.tensor([[4.0], [1.0], [10.0], [2.0], [3.0]])
    for _ in range(150):
        learner.step(learner.batch())
    assert learner.value(*ONE_STATE).item() == pytest.approx(value, rel=0.02)


@pytest.mark.parametrize(("squared_error", "move"), [(False, 0.6914), (True, 0.5072)])
def test_continuous_actions_are_weighted_alike(tmp_path, squared_error, move):
    """The weights are 1 : e on -0.5 and 0.8777, whose mean is 0.5072. Taken before the tanh, it gives 0.6914."""
    log = pulls([([-0.5], 0), ([0.8777], 1)])
    learner = QUICK | {"beta": 1, "squared_error": squared_error, "batch_size": 512}
    head = trained(tmp_path, Parabola(), learner, data={"path": log}, updates=5).policy.head(*ONE_STATE, None)
    assert head.mean.tanh().item() == pytest.approx(move, abs=0.03)


def test_the_scale_travels_with_the_policy_and_is_not_fitted_again(tmp_path):
    """Only the difference between 700 and 701 tells which arm is better."""
    log = [
        {"episode": 2 * side + (move == "a"), "features": [700.0 + side, 5.0], "action": move, "reward": pay}
        for side, pays in enumerate([(1, 0), (0, 1)])
        for move, pay in zip("ab", pays, strict=True)
    ]
    sparring.train(recipe(None, SETTLED | {"kind": "riql"}, data={"path": log}, updates=4), out=tmp_path / "first")
    other = [row | {"features": [0.0, 0.0]} for row in log]
    again = recipe(None, QUICK | {"kind": "riql"}, data={"path": other}, policy=str(tmp_path / "first"), updates=0)
    sparring.train(again, out=tmp_path / "second")
    views = [sparring.View(observation="", features=(x, 5.0), actions=("a", "b")) for x in (700.0, 701.0)]
    for run in ("first", "second"):
        found = sparring.load_policy(tmp_path / run).probabilities(
            [sparring.Request(view=x, agent="player_0") for x in views]
        )
        assert [row[0] for row in found] == pytest.approx([0.9526, 0.0474], abs=0.03)
