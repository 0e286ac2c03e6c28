"""The expected figures of Mini-Gems come from a separate implementation in plain NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sparring
from sparring import Request, load_game, load_policy

UP, RIGHT, DOWN, LEFT, STAY = range(5)


def judged(game, policy):
    return game.exact_metrics(
        lambda agent, views: policy.probabilities([Request(view=view, agent=agent) for view in views])
    )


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
    returns = sparring.play("mini-gems", "bot:expert", episodes=15).results.split("agent")["red"]["return"]
    assert returns.mean() == pytest.approx(49.9166, abs=4 * returns.std() / 15**0.5)


def test_mini_gems_pays_and_moves_its_gems():
    game, start = load_game("mini-gems"), np.array([(0 * 16 + 3) * 8])  # red at (0, 0), blue at (0, 3)
    moves = np.array([(STAY, UP), (RIGHT, DOWN), (LEFT, LEFT)])
    after, rewards, ended = game.advance(start.repeat(3), moves, None)
    assert (rewards.tolist(), ended.any()) == ([[6, 6], [1, 1], [0, 0]], False)
    assert [game.describe(state, 0).partition("Gems: ")[2] for state in after] == [
        "red at (0, 1), blue at (1, 3), purple at (3, 0) and (3, 3).",
        "red at (2, 0), blue at (3, 2), purple at (0, 0) and (0, 3).",
        "red at (0, 1), blue at (1, 3), purple at (0, 0) and (0, 3).",
    ]


@pytest.mark.parametrize(
    ("red", "blue", "moves", "rewards", "collected"),
    [
        ((1, 0), (1, 0), (RIGHT, RIGHT), [1, 0], [0]),  # blue does not take a red gem
        ((0, 0), (2, 2), (UP, STAY), [0, 1], [3]),
        ((5, 5), (0, 0), (STAY, STAY), [0, 0], []),
        ((5, 5), (6, 5), (UP, RIGHT), [6, 6], [6, 7]),  # one leaves a purple gem as the other reaches one
        ((5, 4), (5, 6), (RIGHT, LEFT), [6, 6], [6]),
    ],
)
def test_the_rules_of_gems(red, blue, moves, rewards, collected):
    gems = [(1, 1), (0, 8), (0, 9), (2, 2), (0, 10), (0, 11), (5, 5), (6, 6), (0, 12)]
    game, states = load_game("gems"), np.array([[red, blue, *gems, (5, 0)]] * 50)
    after, paid, ended = game.advance(states, np.array([moves] * 50), np.arange(50, dtype=np.uint64))
    assert paid[0].tolist() == rewards
    assert np.flatnonzero((after != states)[:, 2:11].any((0, 2))).tolist() == collected
    assert (after[:, 2:11][:, collected] >= 1).all()
    assert ended.all() == (len(collected) == 2)


@pytest.mark.parametrize("name", ["mini-gems", "gems"])
def test_a_state_is_restored_from_its_features(name):
    game = load_game(name)
    states = game.initial(np.arange(100, dtype=np.uint64))
    assert (
        game.restore(*(x(states).astype(np.float32) for x in (game.features, game.global_features))) == states
    ).all()


def test_the_collector_far_outdoes_random_play():
    collector, random = (
        sparring.play("gems(size=8)", x, episodes=4).returns["red"] for x in ("bot:collector", "random")
    )
    assert collector > 12 > 4 > random
