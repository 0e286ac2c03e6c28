"""The expected figures of Mini-Gems come from a separate implementation in plain NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sparring
from sparring import Request, load_game, load_policy

UP, RIGHT, DOWN, LEFT, STAY = range(5)


def judged(game, policy):
    return game.judge(lambda agent, views: policy.probabilities([Request(view=view, agent=agent) for view in views]))


def test_the_solver_finds_the_known_equilibrium():
    game = load_game("mini-gems")
    model, q, expert = game.solution
    visited, likeliest = model.visits(expert, 30).sum((0, 1)) / 30, np.isclose(expert, expert.max(1, keepdims=True))
    assert_allclose(model.returns(expert, 30), 49.9166, atol=1e-3)
    assert_allclose(model.returns(np.full_like(expert, 0.2), 30), 2.1541, atol=1e-3)
    assert_allclose(model.returns(likeliest / likeliest.sum(1, keepdims=True), 30), 59.17, atol=5e-3)
    assert model.soft(q)[1].mean() / 2 == pytest.approx(18.9780, abs=1e-3)
    assert_allclose(-(expert * np.log(expert)).sum(1) @ visited, 0.5127, atol=1e-3)
    assert game.describe(np.array(0), 1).startswith("You are blue, at (0, 0); red is at (0, 0). Gems: red at (0, 1),")
    at_the_corner = [[0.2942, 0.1133, 0.0039, 0.2942, 0.2942], [0.3298, 0.0054, 0.0054, 0.3298, 0.3298]]
    assert_allclose(expert[:, :, 0], at_the_corner, atol=1e-3)
    assert_allclose(model.returns(load_game("mini-gems(rationality=1)").solution.policy, 30), 22.936, atol=1e-3)


def test_the_judge_gives_the_expert_1_and_uniform_play_0():
    game = load_game("mini-gems")
    expert, uniform = (judged(game, load_policy(name, game)) for name in ("bot:expert", "random"))
    assert (expert["normalized_return"], expert["expert_kl"], expert["score"]) == pytest.approx((1, 0, 1))
    assert (uniform["normalized_return"], uniform["expert_kl"]) == pytest.approx((0, np.log(5) - 0.5127), abs=1e-3)


def test_the_expert_earns_in_play_what_the_solver_says():
    returns = sparring.play("mini-gems", "bot:expert", episodes=30).results.split("agent")["red"]["return"]
    assert returns.mean() == pytest.approx(49.9166, abs=4 * returns.std() / 30**0.5)
