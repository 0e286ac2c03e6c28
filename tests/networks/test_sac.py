import numpy as np
import pytest
import torch
from scipy.stats import norm

from sparring.learn.algorithms.online.sac import actor_loss, aggregated, critic_loss
from sparring.policies.network.distributions import Categorical, SquashedGaussian, gather_action
from tests.helpers import reference_cases
from tests.networks.toys import ONE_STATE, Arms, Parabola, trained

FIXED = {"kind": "sac", "entropy_coef": 0.5, "tune_entropy_coef": False}
QUICK = {"learning_rate": {"start": 0.03, "end": 0.001}, "batch_size": 64, "warmup": 0, "target_rate": 0.5}


def outcome(learner):
    head = learner.policy.head(*ONE_STATE, torch.ones(1, 3, dtype=torch.bool))
    probs, q = head.probs(1.0)[0].detach(), learner.critic(*ONE_STATE).mean(0)[0].detach().double()
    return probs.tolist(), float(probs @ q + learner.temperature.alpha * head.entropy().detach())


def test_the_authors_losses():
    for case in reference_cases("value/sd-sac"):
        given, settings = {key: torch.tensor(x) for key, x in case["input"].items()}, case["params"]
        q, target = (gather_action(given[name], given["action"]) for name in ("q1", "target_q1"))
        head = Categorical(given["logits"], torch.ones_like(given["logits"], dtype=torch.bool))
        value = (head.log_probs.exp() * aggregated(torch.stack([given["q1"], given["q2"]]), settings["q_agg"])).sum(-1)
        actor = actor_loss(value, head.entropy(), settings["alpha"], given["old_entropy"], settings["entropy_penalty"])
        losses = {"critic1_loss": critic_loss(q, given["y"], target, settings["q_clip"]), "actor_loss": actor}
        assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(case["expected"], rel=1e-5)


def test_clipping_compares_two_means():
    q, target, y = torch.tensor([2.0, 0.0]), torch.tensor([0.0, 3.0]), torch.tensor([2.0, 2.0])
    assert critic_loss(q, y, target, 0.5) == 2  # against (1.5^2 + 0.5^2) / 2; row by row it would be 3.125


@pytest.mark.parametrize("switches", [{}, {"q_aggregate": "mean", "value_clip": 0.5}], ids=["plain", "sd-sac"])
@pytest.mark.parametrize(("terminates", "value"), [(True, 1.0715), (False, 10.7147)])
def test_the_soft_optimum_bootstraps_only_on_truncation(tmp_path, switches, terminates, value):
    learner = FIXED | QUICK | switches | {"gamma": 0.9}
    probs, found = outcome(trained(tmp_path, Arms(terminates=terminates), learner, updates=4 if terminates else 10))
    assert probs == pytest.approx([0.8668, 0.1173, 0.0159], abs=0.01)
    assert found == pytest.approx(value, rel=0.01)


@pytest.mark.parametrize(("aim", "alpha"), [(None, 0.5929), (0.98 * np.log(3), 3.8627)])
def test_the_temperature_is_tuned_to_the_entropy(tmp_path, aim, alpha):
    learner = QUICK | {"kind": "sac", "entropy_coef": 2.0} | ({"target_entropy": aim} if aim else {})
    assert trained(tmp_path, Arms(), learner, updates=12).temperature.alpha == pytest.approx(alpha, rel=0.03)


def test_a_parabola_gives_a_normal_policy(tmp_path):
    """Its mean is the best move, and its variance alpha / (2 k). The box is wide enough to hardly bend it."""
    game, learner = (
        Parabola(best=0.3, steepness=2.0, bound=2.0),
        FIXED | QUICK | {"entropy_coef": 0.2, "critic_hidden": [64]},
    )
    policy = trained(tmp_path, game, learner | {"buffer": 600, "batch_size": 256}, updates=14, episodes=200).policy
    moves = 2 * policy.head(*ONE_STATE, None).inverse_cdf(torch.linspace(0.0005, 0.9995, 1000)[:, None], 1.0).detach()
    assert (moves.mean().item(), moves.var().item()) == (pytest.approx(0.3, abs=0.02), pytest.approx(0.05, rel=0.15))


def test_the_density_of_a_squashed_normal():
    head, raw = SquashedGaussian(torch.tensor([[0.4, -0.5]])), 1.1
    expected = norm(0.4, np.exp(-0.5)).logpdf(raw) - np.log(1 - np.tanh(raw) ** 2)
    assert head.log_prob(torch.tensor([[np.tanh(raw)]])).item() == pytest.approx(expected)
    assert head.sample(torch.tensor([[0.7 / np.exp(-0.5)]]))[1].item() == pytest.approx(expected)
