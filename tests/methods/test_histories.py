"""The encoder of histories: InfoNCE, `clam` and `comi-irl`."""

from math import log

import numpy as np
import pytest
import torch
from scipy.stats import binom
from torch.testing import assert_close

import sparring
from sparring import SparringError, Steps, load_policy
from sparring.learn import LearnerContext
from sparring.learn.algorithms.base import build_learner
from sparring.learn.algorithms.common.contrastive import Histories, info_nce
from sparring.learn.algorithms.imitation.comi_irl import clusters
from tests.methods.encoder_toys import Partner, Tastes, two_experts
from tests.networks.toys import Arms, Parabola, assert_resumes_exactly, recipe

HISTORY = {"kind": "history-network", "hidden": [16]}


def test_info_nce():
    apart, equal = torch.eye(2), torch.ones(2, 2)
    assert [info_nce(apart, 5 * apart, t).item() for t in (0.3, 0.5)] == pytest.approx([0.0689, 0.2395], abs=5e-5)
    assert info_nce(equal, equal, 0.3).item() == pytest.approx(log(3))


def test_a_view_is_a_stretch_of_8_to_48_steps_of_its_own_episode():
    histories, rng = Histories(torch.arange(7), torch.tensor([7])), torch.Generator().manual_seed(0)
    histories.add(torch.arange(100, 151), torch.tensor([1, 50]), capacity=2)
    chosen, shares = torch.tensor([0] + [1] * 1000), build_learner("clam").stretch
    steps, owner = histories.view(chosen, rng, 0.0, shares)
    sizes = owner.bincount()
    assert (sizes[0], sizes[1:].min(), sizes.max()) == (1, 8, 48)
    assert (steps[0], steps[1:].min(), steps.max()) == (100, 101, 150)
    assert (steps.diff()[owner.diff() == 0] == 1).all()
    assert len(histories.view(chosen[1:], rng, 0.3)[0]) / 1000 == pytest.approx(1 + 0.7 * 49, abs=0.3)


def clam_on(game, **settings):
    learner, policy = build_learner({"kind": "clam", "epochs": 1, **settings}), load_policy(HISTORY, game)
    for weight in policy.module.parameters():
        weight.detach().normal_(0, 0.3, generator=torch.Generator().manual_seed(1))
    learner.attach(policy, LearnerContext([game], game.agents, updates=1))
    return learner, sparring.play(game, policy, episodes=3).steps


@pytest.mark.parametrize("game", [Partner(6), sparring.load_game("ipd(rounds=4)"), Parabola(terminates=False, ticks=3)])
def test_the_learner_reads_what_the_policy_remembered_in_play(game):
    learner, steps = clam_on(game)
    found = learner.trajectories(steps.take(np.random.default_rng(0).permutation(len(steps))))
    logprob = learner.policy.head(*found.rows.inputs).log_prob(found.rows.action)
    assert logprob.tolist() == pytest.approx(found.steps["logprob"].tolist(), abs=1e-3)


@pytest.mark.parametrize("terminates", [True, False])
def test_the_embedding_is_a_mean_that_goes_on_past_a_truncation(terminates):
    learner, steps = clam_on(Partner(4, terminates))
    own = steps.take(steps.trajectories() == 1)
    rows, encoder = learner.trajectories(own).rows, learner.policy.encoder
    seen = torch.tensor(own.arrow["features"].to_pylist())
    assert_close(rows.features[2], torch.cat([seen[2], encoder(seen[:3]).mean(0)]))
    assert rows.discount.tolist() == pytest.approx([0.99, 0.99, 0.99, 0 if terminates else 0.99])
    if not terminates:
        last = torch.tensor(own.arrow["next_features"].to_pylist()[-1:])
        assert_close(rows.next_features[3, 2:], encoder(torch.cat([seen, last])).mean(0))


def test_the_policys_encoder_is_a_slow_copy_that_ppo_does_not_move():
    learner, steps = clam_on(Partner(6), encoder_steps=1, encoder_rate=0.1, learning_rate=0.1)
    before = [weight.detach().clone() for weight in learner.policy.encoder.parameters()]
    learner.update(steps)
    for old, slow, fast in zip(
        before, learner.policy.encoder.parameters(), learner.contrast.encoder.parameters(), strict=True
    ):
        assert not fast.equal(old)
        assert_close(slow, 0.99 * old + 0.01 * fast)


def best_mean_reward(recall):
    """To follow the majority of the rounds that are recalled is best, and a tie pays 1/2."""
    seen = np.minimum(np.arange(50), recall)
    right = binom.sf(seen // 2, seen, 0.7) + binom.pmf(seen / 2, seen, 0.7) / 2
    return np.mean(0.3 + 0.4 * right)


def test_what_a_memory_is_worth():
    assert [best_mean_reward(1), best_mean_reward(50)] == pytest.approx([0.5784, 0.6751], abs=5e-5)


@pytest.mark.slow
def test_clam_beats_any_policy_without_a_memory_once_loaded(tmp_path):
    learner = "clam(learning_rate=0.01, gamma=0, epochs=4, batch_size=200, encoder_batch=64)"
    run = sparring.train(recipe(Partner(), learner, policy=HISTORY, updates=15, episodes=16), out=tmp_path)
    losses = [row["contrastive_loss"] for row in run.history[4:]]  # from then on, each batch has 64 episodes
    assert np.mean(losses[-3:]) < np.mean(losses[:3]) < log(127)
    earned = sparring.play(Partner(), str(run.path), episodes=200).steps["reward"].mean()
    assert 0.5784 + 0.04 < earned < 0.6751 + 0.015  # the standard error is 0.005


@pytest.mark.slow
def test_clam_resumes_exactly_against_its_own_checkpoints(tmp_path):
    settings = {"policy": HISTORY, "updates": 4, "episodes": 4, "pool": {"mode": "lagged", "every": 1}}
    assert_resumes_exactly(tmp_path, recipe("ipd(rounds=4)", "clam(epochs=1, buffer=9, encoder_batch=4)", **settings))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policy": "network"}, "Set policy=history-network"),
        ({"learner": "ppo"}, "Set learner=clam"),
        ({"segment": 4}, "Set segment=0"),
    ],
)
def test_clam_refuses_what_does_not_fit(tmp_path, settings, message):
    with pytest.raises(SparringError, match=message):
        sparring.train(recipe(Arms(), "clam", policy=HISTORY, updates=1) | settings, out=tmp_path)


def test_move_shares_nearly_always_fall_into_two_components():
    rng, right = np.random.default_rng(0), 0
    for _ in range(200):
        first = torch.tensor(rng.binomial(50, np.repeat([0.8808, 0.1192], 50)))
        right += clusters(torch.stack([first, 50 - first], 1), 15).tolist() == [0] * 50 + [1] * 50
    assert right >= 195  # 199 are expected


def test_ties_are_neighbours_and_the_largest_cluster_comes_first():
    angles = torch.tensor([2.0, 2.0, -0.21, -0.2, 0.0, 0.2, 0.21])
    assert clusters(torch.stack([angles.double().cos(), angles.double().sin()], 1), 1).tolist() == [1, 1, 0, 0, 0, 0, 0]


def on_two_experts(learner, sizes=(50, 50), **settings):
    return recipe(Tastes(), learner, data={"path": two_experts(0, sizes)}, **{"updates": 4} | settings)


def test_comi_irl_recovers_both_rewards_where_one_fit_finds_none(tmp_path):
    table, learner = {"policy": "trainable-table", "updates": 6}, "comi-irl(inverse=equilibrium-fit)"
    run = sparring.train(on_two_experts(learner, **table), out=tmp_path / "each")
    reward, about = sparring.runs.Run(run.path).read_reward()
    assert [x["weight"] for x in about["weights"]] == pytest.approx([2, -2], abs=0.18)
    assert [x["stderr"] for x in about["weights"]] == pytest.approx([0.06, 0.06], abs=0.006)
    assert [run.metrics[f"intention{k}/loss"] for k in range(2)] == pytest.approx([0.365, 0.365], abs=0.04)
    assert reward["intention"].tolist() == [0, 0, 1, 1]
    (stored,) = map(Steps.read, (run.path / "steps").iterdir())
    assert stored["intention"].tolist() == stored["expert"].tolist()
    one = sparring.train(on_two_experts("equilibrium-fit", **table), out=tmp_path / "one").metrics
    assert one["weight/first"] == pytest.approx(0, abs=0.06)
    assert one["loss"] == pytest.approx(0.693, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("intention", "expert"), [(0, 1), (1, 0)])
def test_a_learner_that_plays_runs_as_it_would_on_the_chosen_experts_rows(tmp_path, intention, expert):
    inverse = {"kind": "ma-airl", "gradient_steps": 3}
    learner = {"kind": "comi-irl", "inverse": inverse, "intention": intention, "encoder_steps": 20}
    table = on_two_experts(learner, (20, 30), episodes=2)
    rows = table["data"]["path"]
    alone = table | {"learner": inverse, "data": {"path": rows.take(rows["expert"] == expert)}}
    found, expected = (sparring.train(x, out=tmp_path, force=True).policy.weights() for x in (table, alone))
    assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inverse", "policy"), [("iq-learn(gradient_steps=2)", "network"), ("equilibrium-fit", "trainable-table")]
)
def test_the_fits_of_all_intentions_resume_exactly(tmp_path, inverse, policy):
    learner = {"kind": "comi-irl", "inverse": inverse, "encoder_steps": 5, "neighbours": 4}
    run = assert_resumes_exactly(tmp_path, on_two_experts(learner, (5, 5), policy=policy))
    assert "intention1/loss" in run.metrics


@pytest.mark.parametrize(
    ("learner", "held_out", "message"),
    [
        ({"inverse": "clone"}, 0, "must name a learner such as"),
        ({"inverse": "ma-airl"}, 0, "ma-airl plays, so a run fits one intention"),
        ({"intention": 1}, 0, "from 0 to 0"),
        ({}, 0.5, "Set data.held_out=0"),
    ],
)
def test_comi_irl_refuses_what_does_not_fit(tmp_path, learner, held_out, message):
    table = on_two_experts({"kind": "comi-irl", "encoder_steps": 0, **learner}, (2, 2))
    with pytest.raises(SparringError, match=message):
        sparring.train(table, out=tmp_path, settings={"data.held_out": held_out})
