from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import sparring
from sparring import SparringError, load_game
from sparring.learn.algorithms.online.qmix import MonotoneMixer, mixed
from tests.helpers import reference_cases
from tests.networks.teams import every_play, fitted, set_outputs, table, untrained
from tests.networks.toys import Arms, Parabola, recipe


def greedy_returns(game, learner):
    return set(sparring.play(game, learner.policy, episodes=8).results["return"])


def test_the_authors_mixer():
    for case in reference_cases("value/qmix"):
        found = mixed(**{key: torch.tensor(x) for key, x in case["input"].items()})
        assert_allclose(found, case["expected"]["q_tot"], atol=1e-5)


def test_the_mixer_by_hand():
    q, w1, b1, w2, v = map(torch.tensor, ([[1.0, -2]], [[[-3.0, 1], [1, -1]]], [[1.0, 0]], [[-2.0, 4]], [5.0]))
    assert mixed(q, w1, b1, w2, v).item() == pytest.approx(2 * 2 + 4 * np.expm1(-1) + 5)


def test_the_agents_best_actions_are_the_teams():
    generator = torch.Generator().manual_seed(0)
    mix, own, state = (
        MonotoneMixer(3, 5, (8,), generator),
        torch.randn(50, 3, 4, generator=generator),
        torch.randn(50, 5, generator=generator),
    )
    joint = own[:, range(3), torch.tensor([*product(range(4), repeat=3)])].requires_grad_()
    values = mix(joint, state)
    assert (torch.autograd.grad(values.sum(), joint)[0] >= 0).all()
    assert_allclose(values.amax(1).detach(), mix(own.amax(-1), state).detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "first_step", "game_b", "earned"),
    [("vdn", [6.93, 6.435], [[-1.5, 2.5], [2.5, 6.5]], 7), ("qmix", [6.93, 7.92], [[0, 1], [1, 8]], 8)],
)
def test_the_two_step_game(tmp_path, kind, first_step, game_b, earned):
    settings = {"kind": kind, "learning_rate": {"start": 0.01, "end": 0, "over": 300}, "target_rate": 0.1}
    learner = fitted(tmp_path, game := load_game("two-step"), settings, every_play(game, 2), 300, policy="network")
    assert_allclose(table(learner, [1, 0, 0]), np.column_stack([first_step] * 2), atol=0.03)
    assert_allclose(table(learner, [0, 0, 1]), game_b, atol=0.03)
    assert greedy_returns(game, learner) == {earned}


def test_a_sum_misses_the_best_cell_of_the_penalty_game(tmp_path):
    learner = fitted(tmp_path, game := load_game("penalty"), {"kind": "vdn"}, every_play(game), 150)
    assert_allclose(table(learner, [1]), [[-6.22, -4.89, -4.89], *[[-4.89, -3.56, -3.56]] * 2], atol=0.02)
    assert greedy_returns(game, learner) == {0}


def test_so_does_the_best_monotone_fit_at_a_penalty_of_20(tmp_path):
    """That pools the 8 with the four penalties: 22.4^2 + 4 * 5.6^2."""
    learner = fitted(tmp_path, game := load_game("penalty(penalty=20)"), {"kind": "qmix"}, every_play(game), 200)
    assert np.square(table(learner, [1]) - game.payoffs).sum() == pytest.approx(627.2, abs=1)
    assert greedy_returns(game, learner) == {0}


@pytest.mark.parametrize(("kind", "metric"), [("qmix", "loss"), ("cfcql", "value_loss")])
@pytest.mark.parametrize(("terminates", "y"), [(True, 0.5), (False, 0.5 + 0.5 * (20 + 20))])
def test_the_target_is_bootstrapped_only_on_truncation(tmp_path, kind, metric, terminates, y):
    """The agents are paid 1 and 0. Next, c is illegal, the network likes b best, and its target gives b 20."""
    game, settings = Arms(terminates=terminates, players=2), {"kind": kind, "mixer": "sum", "gamma": 0.5}
    data = sparring.Steps([row | {"next_legal": ["a", "b"]} for row in every_play(game).rows()[2:4]])
    learner = untrained(tmp_path, game, settings, data, 1)
    set_outputs(learner.policy.module, [1, 2, 3])
    set_outputs(learner.target.copy, [30, 20, 40])
    assert learner.step(learner.logged)[metric].item() == pytest.approx((1 + 2 - y) ** 2)


def test_it_explores_by_epsilon_and_is_saved_greedy(tmp_path):
    learner = {"kind": "vdn", "epsilon": 0.3, "gradient_steps": 1}
    run = sparring.train(recipe(Arms(), learner, updates=1, episodes=2000), out=tmp_path)
    moves = Counter(sparring.Steps.read(next(run.path.glob("steps/*")))["action"])
    assert sorted(moves.values()) == pytest.approx([200, 200, 1600], abs=60)
    assert len(set(sparring.play(Arms(), str(run.path), episodes=20).steps["action"])) == 1


@pytest.mark.parametrize(
    ("game", "learner", "message"),
    [(Parabola(), "qmix", "needs listed actions"), ("trap", "qmix(epsilon=2)", "epsilon.*cannot pass 1")],
)
def test_refusals(tmp_path, game, learner, message):
    with pytest.raises(SparringError, match=message):
        sparring.train(recipe(game, learner), out=tmp_path)


@pytest.mark.parametrize(("game", "expected"), [("two-step", 4.75), ("trap", -85 / 9), ("penalty", -40 / 9)])
def test_a_game_judges_uniform_play_exactly(game, expected):
    game = load_game(game)
    judged = game.exact_metrics(lambda agent, views: [[1 / len(view.actions)] * len(view.actions) for view in views])
    assert judged["score"] == pytest.approx(expected)
