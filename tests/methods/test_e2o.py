from itertools import combinations
from math import pi, sqrt

import numpy as np
import pytest
import torch
from scipy.special import expit

import sparring
from sparring import SparringError
from sparring.learn.algorithms.online.e2o import pair_minimum
from tests.networks.toys import ONE_STATE, Arms, Parabola, assert_resumes_exactly, recipe, trained

BRIEF = {"gradient_steps": 2, "batch_size": 8, "warmup": 0}
LOG = {"policy": "random", "episodes": 12}


def weights(path, game, learner, **settings):
    run = sparring.train(recipe(game, BRIEF | learner, episodes=6, **settings), out=path, force=True)
    return [weight.tolist() for weight in run.policy.weights().values()]


def test_the_pair_minimum():
    assert pair_minimum(torch.tensor([3.0, 1.0, 4.0, 2.0])).item() == pytest.approx(5 / 3)
    q = torch.randn(6, 4, 3, generator=torch.Generator().manual_seed(0))
    assert torch.allclose(pair_minimum(q), sum(a.minimum(b) for a, b in combinations(q, 2)) / 15, atol=1e-6)


def test_its_bias_does_not_grow_with_the_number_of_critics():
    errors = torch.randn(10, 50_000, generator=torch.Generator().manual_seed(0))
    assert errors.amin(0).mean().item() == pytest.approx(-1.539, abs=0.01)
    assert [pair_minimum(errors[:n]).mean().item() for n in (2, 4, 10)] == pytest.approx([-1 / sqrt(pi)] * 3, abs=0.01)


@pytest.mark.parametrize("game", [Arms(terminates=False), Parabola(terminates=False)], ids=["listed", "box"])
def test_with_two_critics_one_candidate_and_no_weights_it_is_sac(tmp_path, game):
    plain = {"kind": "e2o", "critics": 2, "candidates": 1, "distrust": 0}
    sac = weights(tmp_path, game, {"kind": "sac"}, updates=2)
    assert weights(tmp_path, game, plain, updates=2) == sac
    assert weights(tmp_path, game, plain | {"candidates": 5}, updates=2) != sac


def test_offline_it_reads_only_the_data_and_takes_the_minimum(tmp_path):
    game, settings = Parabola(terminates=False), {"data": LOG, "updates": 2}
    offline = weights(tmp_path, game, {"kind": "e2o", "offline_updates": 2}, **settings)
    other_rewards = Parabola(terminates=False, top=5.0)
    sparring.train(recipe(game, BRIEF | {"kind": "e2o"}, data=LOG, updates=1), out=tmp_path / "logged")
    settings["data"] = {"path": str(sparring.runs.Run(tmp_path / "logged").data)}
    learner = {"kind": "e2o", "offline_updates": 2, "q_aggregate": "min", "distrust": 0}
    assert weights(tmp_path / "run", other_rewards, learner, **settings) == offline
    assert weights(tmp_path / "run", game, {"kind": "e2o", "offline_updates": 1}, **settings) != offline


def played(learner, game):
    with learner.exploring():
        exploring = sparring.play(game, learner.policy, episodes=600).steps["action"]
    return exploring, sparring.play(game, learner.policy, episodes=600).steps["action"]


def test_it_explores_the_listed_action_with_the_highest_bound(tmp_path):
    learner = trained(tmp_path, Arms(), BRIEF | {"kind": "e2o", "learning_rate": 1e-9}, updates=1)
    learner.critic = lambda features, seat, action: torch.tensor([[1.0, -1.0, 0.5], [1.0, 1.0, 0.5]])[:, action]
    exploring, after = played(learner, Arms())  # the bounds are 1, 1.41 and 0.5
    assert (exploring == "b").mean() == pytest.approx(1 - (2 / 3) ** 5, abs=0.04)
    assert (after == "b").mean() == pytest.approx(1 / 3, abs=0.06)


def test_critics_judge_candidates_on_their_own_scale(tmp_path):
    game = Parabola(bound=10.0)
    learner = trained(tmp_path, game, BRIEF | {"kind": "e2o", "candidates": 50}, updates=1)
    learner.critic = lambda features, seat, action: -(action[:, 0] - 0.5).abs().expand(2, -1)
    assert np.median(np.vstack(played(learner, game)[0])) == pytest.approx(5, abs=0.1)


@pytest.mark.parametrize(("terminates", "y", "weight"), [(False, 2 + 0.5 * 0.4 / 3, 0.5 + expit(-1)), (True, 2, 1)])
def test_an_error_counts_less_where_the_critics_disagree(tmp_path, terminates, y, weight):
    """The targets say 0.1, 0.2 and 0.3: their std is 0.1, and their pairs' minima 0.1, 0.1 and 0.2."""
    settings = BRIEF | {"kind": "e2o", "critics": 3, "gamma": 0.5}
    learner = trained(tmp_path, Arms(pays=(2.0,), terminates=terminates), settings, updates=1)
    learner.target.forward = lambda features, seat: torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1).expand(3, len(seat), 1)
    expected = weight * (learner.critic(*ONE_STATE) - y).square().sum().item()
    assert learner.fit_critics(learner.batch())["value_loss"].item() == pytest.approx(expected, rel=1e-5)


def test_offline_updates_need_data(tmp_path):
    with pytest.raises(SparringError, match="Add --set data=FILE"):
        sparring.train(recipe(Arms(), {"kind": "e2o", "offline_updates": 1}), out=tmp_path)


@pytest.mark.slow
def test_it_reaches_the_soft_optimum(tmp_path):
    """The policy is softmax(r / alpha), and its value alpha * logsumexp(r / alpha) / (1 - gamma)."""
    settings = {"kind": "e2o", "entropy_coef": 0.5, "tune_entropy_coef": False, "gamma": 0.5, "offline_updates": 1}
    quick = {"learning_rate": {"start": 0.03, "end": 0.001}, "batch_size": 32, "target_rate": 0.5}
    learner = trained(tmp_path, Arms(terminates=False), settings | quick, data=LOG | {"episodes": 100}, updates=5)
    probs = learner.policy.head(*ONE_STATE, torch.ones(1, 3, dtype=torch.bool)).probs(1.0)[0]
    assert probs.tolist() == pytest.approx([0.8668, 0.1173, 0.0159], abs=0.01)
    assert learner.critic(*ONE_STATE).mean(0)[0].tolist() == pytest.approx([2.0715, 1.0715, 0.0715], abs=0.02)


@pytest.mark.slow
def test_the_recipe_learns(tmp_path):
    assert sparring.train("two-modes-e2o", out=tmp_path).metrics["score"] > 0.9  # random play earns 0.3


@pytest.mark.slow
def test_it_resumes_exactly_before_it_goes_online(tmp_path):
    learner = BRIEF | {"kind": "e2o", "offline_updates": 3}
    assert_resumes_exactly(tmp_path, recipe(Parabola(terminates=False), learner, data=LOG, updates=5))
