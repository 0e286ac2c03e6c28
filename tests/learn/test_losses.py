import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from sparring import SparringError
from sparring.core import registry
from sparring.credit.importance import Importance
from sparring.learn.losses.base import Positions
from sparring.learn.losses.policy import DPPO, PPOClip, Reinforce
from sparring.learn.losses.terms import KL, value_loss
from sparring.learn.schedule import Schedule
from tests.helpers import reference_cases


def tensor(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def our_settings(case):
    return {"divisor" if key == "horizon" else key: value for key, value in case["params"].items()}


@pytest.mark.parametrize("name", ["reinforce", "ppo-clip", "gspo", "cispo"])
def test_policy_loss_vectors(name):
    for case in reference_cases(f"losses/{name}"):
        loss, given = registry.build("loss", {"kind": name, **our_settings(case)}), case["input"]
        mask = torch.tensor(given["mask"]).bool()
        logprob, old, advantage = (tensor(given[key]) for key in ("logprob", "old_logprob", "advantage"))
        sequence, gap = mask.nonzero()[:, 0].numpy(), (logprob - old)[mask].detach().numpy()
        shared = torch.tensor(loss.shared_log_ratio(gap, None, sequence)) if loss.shares_ratio else None
        terms, logged = loss(Positions(logprob[mask], old[mask], advantage[mask], shared))
        if "is_weight" in given:
            terms = terms * tensor(given["is_weight"])[mask]
        total = terms @ torch.tensor(loss.weights(sequence, sequence))
        total.backward()
        assert total.item() == pytest.approx(case["expected"]["loss"], abs=1e-7)
        assert_allclose(logprob.grad, case["expected"]["grad"], atol=1e-7)
        for key, values in logged.items():
            assert values.double().mean().item() == pytest.approx(case["expected"][key], abs=1e-6)


def test_aggregate_vectors():
    for case in reference_cases("losses/aggregate"):
        values, mask = np.array(case["input"]["values"]), np.array(case["input"]["mask"], bool)
        assert values[mask] @ Reinforce(**our_settings(case)).weights(*[mask.nonzero()[0]] * 2) == pytest.approx(
            case["expected"]
        )


def test_importance_vectors():
    for case in reference_cases("losses/is-weight"):
        old, sampler, mask = (np.array(case["input"][key]) for key in ("old_logprob", "sampler_logprob", "mask"))
        weights = Importance(**case["params"])((old - sampler)[mask == 1], mask.nonzero()[0])
        assert_allclose(weights, np.array(case["expected"])[mask == 1], atol=1e-7)


def test_value_loss_vectors():
    for case in reference_cases("losses/value-loss"):
        value, old, target, mask = (tensor(case["input"][key]) for key in ("value", "old_value", "target", "mask"))
        loss = value_loss(value, old, target, case["params"]["value_clip"])[mask == 1].mean()
        loss.backward()
        assert loss.item() == pytest.approx(case["expected"]["loss"], abs=1e-7)
        assert_allclose(value.grad, case["expected"]["grad"], atol=1e-7)


def test_a_value_gains_nothing_beyond_its_clip():
    assert value_loss(tensor([0.25, 1.5, -1]), tensor([0, 0, 0]), tensor([2, 2, 2]), 0.5).tolist() == [
        1.53125,
        1.125,
        4.5,
    ]


@pytest.mark.parametrize(
    ("settings", "expected", "clipped"),
    [
        ({}, [2, 0.5, 1], [1, 0, 0]),
        ({"lower": 0.6}, [2, 0.5, 1], [1, 0, 0]),
        ({"mode": "mask", "lower": 0.6}, [0, 0, 1], [1, 1, 0]),
        ({"level": "sequence"}, [1.5, 1.5, 1], [0, 0, 0]),
        ({"level": "sequence", "upper": 1.2}, [1.2, 1.2, 1], [1, 1, 0]),
        ({"level": "sequence", "normalize": True}, [1.2, 1.2, 0.8], [0, 0, 0]),
    ],
)
def test_importance_weights(settings, expected, clipped):
    importance, gap, sequence = Importance(**settings), np.log([3, 0.5, 1]), np.array([0, 0, 1])
    assert_allclose(importance(gap, sequence), expected)
    assert importance.clips(gap, sequence).tolist() == clipped


@pytest.mark.parametrize(
    ("spec", "expected"),
    [("cispo(clip_low=0.2)", [-0.8, 0.8, -2, 5]), ("sao", [0, 0, -2, 0]), ("reinforce", [-1, 1, -1, 1])],
)
def test_the_weight_that_each_loss_gives_a_token(spec, expected):
    logprob = tensor(np.log([0.5, 0.5, 2, 7]))
    registry.build("loss", spec)(Positions(logprob, tensor([0] * 4), tensor([1, -1, 1, -1])))[0].sum().backward()
    assert_allclose(logprob.grad, expected)


@pytest.mark.parametrize(
    ("sampler", "now", "advantage", "gradient"),
    [
        (0.5, 0.75, 2, 0),  # it has risen by 0.25, as the advantage wants
        (0.5, 0.75, -2, 3),  # so it may come back
        (0.5, 0.25, -2, 0),
        (0.5, 0.25, 2, -1),
        (0.5, 0.65, 2, -2.6),  # PPO would clip these two
        (0.001, 0.1, 2, -200),
        (0.99, 0.78, -2, 0),
    ],
)
def test_dppo_drops_a_token_that_has_moved_far_in_the_advantages_direction(sampler, now, advantage, gradient):
    logprob = tensor(np.log([now]))
    values, logged = DPPO()(Positions(logprob, tensor(np.log([sampler])), tensor([advantage])))
    values.sum().backward()
    assert logprob.grad.item() == pytest.approx(gradient)
    assert logged["clip_fraction"].item() == (gradient == 0)


def test_dppo_has_a_bound_for_each_direction_and_counts_no_token_without_an_advantage():
    positions = Positions(tensor(np.log([0.75, 0.35, 0.1])), tensor(np.log([0.5] * 3)), tensor([1, -1, 0]))
    assert DPPO(clip_low=0.1, clip_high=0.3)(positions)[1]["clip_fraction"].tolist() == [False, True, False]


def test_kl_vectors():
    for case in reference_cases("losses/kl"):
        if case["params"]["clamp"]:
            logprob = tensor(case["input"]["logprob"])
            value = KL[case["params"]["kind"]](logprob - tensor(case["input"]["ref_logprob"]))
            value.sum().backward()
            assert_allclose(value.detach(), case["expected"]["value"], atol=1e-7)
            assert_allclose(logprob.grad, case["expected"]["grad"], atol=1e-7)


@pytest.mark.parametrize(("kind", "direction"), [("k1", "none"), ("k2", "to"), ("k3+", "to"), ("k3", "from")])
def test_the_mean_gradient_of_each_kl(kind, direction):
    logits, reference = tensor([0.3, -0.5, 1.0]), tensor([0.0, 0.4, 0.1]).log_softmax(0)
    own = logits.log_softmax(0)
    exact = {"none": 0 * own.sum(), "to": own.exp() @ (own - reference), "from": reference.exp() @ (reference - own)}
    [sampled] = torch.autograd.grad(own.exp().detach() @ KL[kind](own - reference), logits, retain_graph=True)
    assert_allclose(sampled, torch.autograd.grad(exact[direction], logits)[0], atol=1e-12)


def test_where_ppo_has_a_gradient():
    ratio, advantage = tensor([1, 1.3, 0.7, 0.7, 1.3, 4]), tensor([2, 1, 1, -1, -1, -1])
    logprob = tensor(ratio.log().tolist())
    PPOClip(dual_clip=3)(Positions(logprob, 0 * ratio, advantage))[0].sum().backward()
    assert_allclose(logprob.grad, [-2, 0, -0.7, 0, 1.3, 0])


@pytest.mark.parametrize(
    ("aggregate", "expected"),
    [
        ("token-mean", 0.6),
        ("token-sum", 3),
        ("seq-mean-token-mean", 0),
        ("seq-mean-token-sum", 1.5),
        ("seq-mean-block-sum", 0.5),
    ],
)
def test_replies_of_one_and_four_tokens(aggregate, expected):
    weights = PPOClip(aggregate=aggregate).weights(np.array([0, 1, 1, 1, 1]), block=np.array([0, 1, 2, 2, 2]))
    assert weights @ [-1, 1, 1, 1, 1] == pytest.approx(expected)


def test_a_divisor_is_required():
    with pytest.raises(SparringError, match="needs a divisor"):
        registry.build("loss", "reinforce(aggregate=seq-mean-token-sum-norm)")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [4] * 5),
        ({"end": 1}, [4, 3, 2, 1, 1]),
        ({"end": 0, "shape": "cosine"}, [4, 3, 1, 0, 0]),
        ({"end": 0, "over": 5}, [4, 3, 2, 1, 0]),
        ({"end": 0, "fraction": 0.75}, [4, 2, 0, 0, 0]),
        ({"warmup": 4}, [1, 2, 3, 4, 4]),
    ],
)
def test_schedules(settings, expected):
    assert [Schedule(start=4, **settings)(update, updates=4) for update in range(1, 6)] == pytest.approx(expected)
