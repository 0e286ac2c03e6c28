from math import log

import numpy as np
import pytest
import torch

import sparring
from sparring import SparringError, Steps, load_policy
from tests.methods.boxes import PenaltyBox, SeparateDimensions
from tests.networks.toys import ONE_STATE, Arms, Parabola, assert_resumes_exactly, recipe, trained

POLICY = {"kind": "autoregressive-network", "hidden": [16]}
QUICK = {"kind": "arsq", "learning_rate": {"start": 0.05, "end": 0.0005}, "batch_size": 64, "target_rate": 0.5}
BRIEF = {"kind": "arsq", "gradient_steps": 2, "batch_size": 8}
THIRDS = (-2 / 3, 0.0, 2 / 3)


def logged(actions, rewards):
    rows = enumerate(zip(actions, rewards, strict=True))
    return {"path": Steps([{"episode": i, "features": [1.0], "action": a, "reward": r} for i, (a, r) in rows])}


def first_advantages(learner):
    return learner.policy.advantages(*ONE_STATE, torch.zeros(1, 2, dtype=torch.int64))[:, 0, 0].mean(0).tolist()


def test_points_and_their_bins():
    policy = load_policy(POLICY, Parabola())
    chosen = policy.cut(torch.tensor([[0.5], [-1.0], [1.0]]))
    assert chosen.tolist() == [[3, 3], [0, 0], [4, 4]]
    middles = policy.middles(chosen)[..., 0].numpy()
    assert middles == pytest.approx(np.array([[0, 0.4, 0.48], [0, -0.8, -0.96], [0, 0.8, 0.96]]))


def test_choices_go_level_by_level_and_read_only_the_earlier_ones():
    policy = load_policy(POLICY, PenaltyBox())
    chosen = policy.cut(torch.tensor([[0.5, -0.7]]))
    assert chosen.tolist() == [[3, 0, 3, 3]]
    assert policy.middles(chosen)[0, -1].tolist() == pytest.approx([0.48, -0.72])
    one, other = (policy.advantages(*ONE_STATE, x)[0, 0] for x in (chosen, torch.tensor([[3, 1, 3, 3]])))
    assert (one != other).any(-1).tolist() == [False, False, True, True]


def test_it_plays_the_softmax_of_the_lower_advantage():
    policy = load_policy(POLICY | {"hidden": [], "bins": 2, "levels": 1, "alpha": 0.5}, Parabola(bound=2.0))
    weight, bias = policy.weights().values()
    weight.data.zero_()
    bias.data = 0.5 * torch.tensor([[[0.1, 0.9]], [[0.7, 0.3]]]).log()
    actions = np.vstack(sparring.play(Parabola(bound=2.0), policy, episodes=1000).steps["action"])
    assert {*actions.flat} == {-1, 1}
    assert (actions > 0).mean() == pytest.approx(0.3 / (0.1 + 0.3), abs=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("separate", [False, True])
def test_it_fits_the_table_of_penalty_and_separate_values_do_not(tmp_path, separate):
    data = logged([[a, b] for a in THIRDS for b in THIRDS], [8.0, -12.0, -12.0, -12.0, 0.0, 0.0, -12.0, 0.0, 0.0])
    policy = POLICY | {"hidden": [64], "activation": "silu", "bins": 3, "levels": 1, "alpha": 1, "temperature": 0}
    policy |= {"kind": SeparateDimensions} if separate else {}
    settings = QUICK | {"plays": False, "imitation_coef": 0, "batch_size": 512 if separate else 64}
    learner = trained(tmp_path, PenaltyBox(), settings, policy=policy, data=data, updates=12)
    first = first_advantages(learner)
    if separate:  # the rows' means are -5.33, -4 and -4
        assert [first[0] - first[1], first[2] - first[1]] == pytest.approx([-4 / 3, 0], abs=0.2)
    else:
        assert learner.value(*ONE_STATE).flatten().tolist() == pytest.approx([8.0013] * 2, abs=0.01)
        assert first == pytest.approx([-0.0013, -7.3082, -7.3082], abs=0.01)
    assert sparring.play(PenaltyBox(), tmp_path, episodes=1).returns["p0"] == (0 if separate else 8)


@pytest.mark.slow
@pytest.mark.parametrize(("terminates", "horizon"), [(True, 1), (False, 2)])
def test_the_soft_value_bootstraps_only_on_truncation(tmp_path, terminates, horizon):
    """Four points that all pay 1 are worth 1 + alpha * log(4) at each step."""
    game, policy = Parabola(steepness=0.0, top=1.0, terminates=terminates), POLICY | {"bins": 2, "alpha": 0.5}
    learner = trained(tmp_path, game, QUICK | {"gamma": 0.5}, policy=policy, updates=4)
    assert learner.value(*ONE_STATE).mean().item() == pytest.approx(horizon * (1 + 0.5 * log(4)), rel=0.01)


@pytest.mark.slow
def test_play_finds_the_finest_bin(tmp_path):
    game, policy = Parabola(best=0.48, steepness=10.0), POLICY | {"hidden": [32], "temperature": 0}
    sparring.train(recipe(game, QUICK | {"warmup": 200}, policy=policy, updates=12), out=tmp_path)
    assert sparring.play(game, tmp_path, episodes=1).steps["action"][0] == pytest.approx([0.48])


def test_the_margin_is_for_demonstrated_rows(tmp_path):
    policy = POLICY | {"hidden": [], "bins": 3, "levels": 1}
    learner = trained(tmp_path, Parabola(), BRIEF, policy=policy, data=logged([[0.0]], [0.0]), updates=1, episodes=1)
    weight, bias = learner.policy.weights().values()
    weight.data.zero_()
    bias.data[:] = torch.tensor([-3.0, 0.0, 0.5])
    batch = type(learner.logged).joined(learner.logged, learner.replay.sample(3, learner.rng))
    assert learner.step(batch)["margin_loss"].item() == pytest.approx((-1 + 0.5) / 2 / 4, abs=1e-5)


def test_held_out_actions_are_judged_by_their_bins(tmp_path):
    data, policy = {"policy": "random", "episodes": 8, "held_out": 0.5}, POLICY | {"alpha": 100}
    run = sparring.train(recipe(Parabola(), BRIEF, policy=policy, data=data, updates=1, evaluate={}), out=tmp_path)
    assert run.history[0]["held_out_logprob"] == pytest.approx(-log(25), abs=0.01)


@pytest.mark.parametrize(
    ("game", "learner", "policy", "message"),
    [
        (Arms(), "arsq", POLICY, "these are listed"),
        (Parabola(), "arsq", "network", "Set policy=autoregressive-network"),
        (Parabola(), "arsq", POLICY | {"levels": 30}, "Lower policy.levels"),
        (Parabola(), "arsq(imitation_coef=1)", POLICY, "need data"),
        (Parabola(), "arsq(plays=false)", POLICY, "need data"),
        (Parabola(), "sac(warmup=0)", POLICY, "Use arsq"),
    ],
)
def test_what_it_refuses(tmp_path, game, learner, policy, message):
    with pytest.raises(SparringError, match=message):
        sparring.train(recipe(game, learner, policy=policy, updates=1), out=tmp_path)


@pytest.mark.slow
def test_the_recipe_learns(tmp_path):
    assert sparring.train("two-modes-arsq", out=tmp_path).metrics["score"] > 0.9  # random play earns 0.3


@pytest.mark.slow
def test_it_resumes_exactly(tmp_path):
    data = {"policy": "random", "episodes": 4}
    assert_resumes_exactly(tmp_path, recipe(Parabola(terminates=False), BRIEF, policy=POLICY, data=data, updates=4))
