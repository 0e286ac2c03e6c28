import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import sparring
from sparring import SparringError
from sparring.credit import MARS
from sparring.learn.algorithms.base import LearnerContext
from sparring.learn.algorithms.policy_gradient.learner import PolicyGradient
from sparring.learn.optim import Optimizer, shampoo
from sparring.learn.weights import WeightVersions
from sparring.policies.tabular import TrainableTable
from tests.helpers import make_steps


@pytest.fixture
def gradients(monkeypatch):
    """The gradient of each optimiser step, flattened."""
    seen, step = [], Optimizer.step

    def recording(self, *arguments):
        seen.append(torch.cat([weight.grad.flatten() for weight in self._weights().values()]))
        return step(self, *arguments)

    monkeypatch.setattr(Optimizer, "step", recording)
    return seen


def learner_of(policy, **settings):
    policy.start_training(0)
    learner = PolicyGradient(**settings)
    weights = WeightVersions(policy, sync_every=learner.sync_every, keep_reference="ref_logprob" in learner.needs)
    learner.attach(policy, LearnerContext(updates=10, weights=weights))
    return learner


def update(learner, steps):
    return learner.update(learner.credit(steps))


def stale(steps):
    """As if the weights before the learner's first had sampled them."""
    return steps.with_columns({"policy_version": np.full(len(steps), -1)})


def bandit(rewards, actions, **columns):
    count = len(rewards)
    same = {"agent": "a" * count, "observation": "o" * count, "legal": [["x", "y"]] * count}
    return make_steps([[r] for r in rewards], action=actions, logprob=[np.log(0.5)] * count, **same, **columns)


@pytest.mark.parametrize("loss", ["reinforce", "ppo-clip", "gspo", "cispo", "sao"])
def test_the_gradient_is_the_closed_form_with_no_second_whitening(gradients, loss):
    update(learner_of(TrainableTable(), loss=loss), bandit([30, 10], "xy"))  # advantages of 10 and -10
    assert_allclose(gradients[0][:2], [-5, 5])


@pytest.mark.parametrize(("settings", "optimum"), [({"entropy_coef": 0.5}, 2), ({"kl_coef": 2, "kl_kind": "k2"}, 0.5)])
def test_a_regularised_bandit_settles_at_the_softmax_of_its_rewards(settings, optimum):
    policy, view = TrainableTable(), sparring.View(observation="o", actions=["x", "y"])
    learner = learner_of(policy, learning_rate={"start": 0.1, "end": 0, "over": 150}, **settings)
    for _ in range(150):
        wins = round(1000 * policy.distribution("a", view)[0])  # the expected count, so there is no sampling noise
        update(learner, bandit([1] * wins + [0] * (1000 - wins), "x" * wins + "y" * (1000 - wins)))
    x, y = policy.distribution("a", view)
    assert np.log(x / y) == pytest.approx(optimum, abs=0.02)


def test_an_invalid_action_is_not_credited_with_its_substitutes_success():
    steps = bandit([3, 3, 0, -6], "xxyy", invalid=[True, False, False, True])
    learnt = learner_of(TrainableTable(), invalid_penalty=0.5).credit(steps)
    assert learnt["advantage"].tolist() == [-0.5, 3, 0, -6.5]


def test_constant_groups_can_be_left_out_of_the_denominator(gradients):
    for skip in (False, True):
        learner = learner_of(TrainableTable(), estimator="dr-grpo", skip_constant_groups=skip)
        update(learner, bandit([30, 10, 1, 1], "xyxy", group="aabb"))
    assert [gradient[0].item() for gradient in gradients] == [-2.5, -5]


def test_imitation_adds_the_likelihood_of_successes(gradients):
    update(learner_of(TrainableTable(), estimator="grpo", imitation_coef=0.1), bandit([1, 0], "xy", group="ab"))
    assert_allclose(gradients[0][:2], [-0.05, 0.05])


@pytest.mark.parametrize("settings", [{"importance": {"upper": 9}}, {"loss": "sao(clip_low=1)"}, {"loss": "cispo"}])
def test_a_stale_sampler_is_corrected_for(gradients, settings):
    # The sampler took x four times in five. The policy is uniform, so the true gradient is (3 - 1) / 4.
    steps = bandit([3, 3, 3, 3, 1], "xxxxy").with_columns({"logprob": np.log([0.8] * 4 + [0.2])})
    learner = learner_of(TrainableTable(), estimator="reinforce", **settings)
    update(learner, stale(steps))
    assert_allclose(gradients[0][:2], [-0.5, 0.5])


@pytest.mark.parametrize("ratio", ["token", "turn", "turn-product", "episode"])
def test_shared_ratios_and_token_credit_match_a_plain_loop(tiny, gradients, ratio):
    """Off-policy, and with an episode's turns in different passes."""
    policy = sparring.load_policy(f"hf:{tiny()}(mode=reason, max_new_tokens=4, token_budget=1)")
    policy.start_training(0)
    draw, rows = (
        np.random.default_rng(0),
        sparring.play("maze(turns=3)", policy, episodes=2, invalid="random").steps.rows(),
    )
    for row in rows:
        size = len(row["tokens"])
        row |= {"invalid": False, "token_logprobs": row["token_logprobs"] + draw.normal(0, 0.2, size)}
        row |= {"credit": draw.normal(size=size), "mask": [True, *(draw.random(size - 1) < 0.7)]}

    def estimator(steps):
        return {
            "advantage": steps["reward"],
            "token_advantages": steps.arrow["credit"],
            "token_mask": steps.arrow["mask"],
        }

    learner = learner_of(policy, estimator=estimator, loss=f"ppo-clip(ratio={ratio})", learning_rate=0)
    update(learner, stale(sparring.Steps(rows)))

    for row in rows:
        logits = policy._model.network(torch.tensor([row["prompt_tokens"] + row["tokens"]])).logits[0]
        own = logits[len(row["prompt_tokens"]) - 1 : -1].log_softmax(-1)[range(len(row["tokens"])), row["tokens"]]
        row["gap"] = (own - torch.tensor(row["token_logprobs"]))[torch.tensor(row["mask"])]
    terms = []
    for row in rows:
        episode = torch.cat([other["gap"] for other in rows if other["episode"] == row["episode"]]).mean()
        shared = {"token": row["gap"], "turn": row["gap"].mean(), "turn-product": row["gap"].sum(), "episode": episode}
        r, credit = (
            (shared[ratio].detach() + row["gap"] - row["gap"].detach()).exp(),
            torch.tensor(row["credit"][row["mask"]]),
        )
        terms.append(torch.maximum(-credit * r, -credit * r.clamp(0.8, 1.2)))
    expected = torch.autograd.grad(torch.cat(terms).mean(), list(policy.weights().values()))
    assert gradients[0].norm() > 0.01
    assert_allclose(gradients[0], torch.cat([x.flatten() for x in expected]), atol=1e-4)


def test_a_batch_with_nothing_to_train_on_is_skipped(gradients):
    metrics = update(learner_of(TrainableTable(), kl_coef=1), bandit([1, 0], "xy", failed=[True, True]))
    assert (gradients, metrics["groups_without_signal"]) == ([], 1)


def test_later_epochs_are_clipped():
    metrics = update(learner_of(TrainableTable(), loss="ppo-clip", epochs=2, learning_rate=1), bandit([1, 0], "xy"))
    assert (metrics["ratio_gap"], metrics["clip_fraction"], metrics["grad_norm"]) == (0, 1, 0)


@pytest.mark.parametrize("mode", ["choose", "reason"])
def test_the_token_budget_does_not_change_the_gradient(tiny, gradients, mode):
    for budget in (1, 300, 10_000):
        policy = sparring.load_policy(f"hf:{tiny()}(mode={mode}, max_new_tokens=6, token_budget={budget})")
        learner = learner_of(
            policy, estimator=MARS(), loss="ppo-clip", entropy_coef=0.1, kl_coef=0.1, invalid_penalty=1
        )
        with policy.learning():
            metrics = update(learner, sparring.play("kuhn", policy, episodes=8, invalid="random").steps)
        assert metrics["ratio_gap"] < 1e-4
    assert gradients[0].norm() > 0.01
    assert_allclose(gradients[1], gradients[0], atol=1e-5)
    assert_allclose(gradients[2], gradients[0], atol=1e-5)


def test_the_reference_is_the_adapter_that_training_started_from(tiny, tmp_path):
    learner = {"learning_rate": 0.02, "kl_coef": 0.1}
    recipe = {"game": "kuhn", "policy": f"hf:{tiny()}(layers=2)", "learner": learner, "updates": 3, "episodes": 16}
    assert sparring.train(recipe, out=tmp_path / "first").metrics["kl"] > 1e-3
    history = sparring.train(recipe | {"policy": str(tmp_path / "first")}, out=tmp_path / "second").history
    assert history[1]["kl"] < 1e-8
    assert history[2]["kl"] > 1e-4


def sgd(weights, states, rate):
    for weight in weights:
        weight.sub_(rate * weight.grad)


def test_optimism_converges_where_plain_steps_spiral_out():
    def distance(optimism):
        weight = torch.tensor([1.0, 1.0], requires_grad=True)
        optimizer = Optimizer(lambda: {"w": weight}, sgd, optimism)
        for _ in range(300):  # one player minimises x * y, and the other maximises it
            weight.grad = torch.stack([weight[1], -weight[0]]).detach()
            optimizer.step(0.1, 0)
        return weight.norm().item()

    assert distance(0) == pytest.approx(2**0.5 * 1.01**150, rel=1e-3)
    assert distance(3) < 0.01


@pytest.mark.parametrize("shape", [(2, 30), (30, 2)])
def test_shampoo_matches_its_formula(shape):
    weight, draw, seen = torch.zeros(shape, dtype=torch.float64), torch.Generator().manual_seed(0), []
    optimizer = Optimizer(lambda: {"w": weight}, shampoo)
    for _ in range(11):
        weight.zero_().grad = torch.randn(shape, generator=draw, dtype=torch.float64)
        seen.append(weight.grad if shape[0] == 2 else weight.grad.T)
        optimizer.step(1, 0)
        values, vectors = torch.linalg.eigh(torch.stack([g.T @ g for g in seen[-8:]]).mean(0))
        expected = -seen[-1] @ vectors @ (values + 1e-6 * values[-1]).rsqrt().diag() @ vectors.T
        assert_allclose(weight if shape[0] == 2 else weight.T, expected, atol=1e-8)


def test_shampoo_is_for_adapters():
    with pytest.raises(SparringError, match="only LoRA adapters"):
        learner_of(TrainableTable(), optimizer="shampoo")


def test_a_gradient_that_is_not_finite_changes_no_weight():
    weight = torch.ones(1, requires_grad=True)
    weight.grad = torch.tensor([torch.nan])
    with pytest.raises(SparringError, match="diverged"):
        Optimizer(lambda: {"w": weight}, sgd).step(1, 1)
    assert weight.item() == 1


def test_an_invalid_action_is_not_imitated(gradients):
    update(learner_of(TrainableTable(), estimator="grpo", imitation_coef=0.1), bandit([1], "x", invalid=[True]))
    assert not gradients[0].any()
