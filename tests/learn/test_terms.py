"""Loss terms of a user's own, and those that see the whole distribution over the legal actions."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import sparring
from sparring import SparringError
from sparring.learn.losses import Loss, Term
from sparring.policies.tabular import TrainableTable
from tests.helpers import run_contents
from tests.learn.test_learner import bandit, gradients, learner_of, update  # noqa: F401


@dataclass(frozen=True, kw_only=True)
class ExactKL(Term):
    needs = ("distribution", "ref_distribution")

    def __call__(self, positions):
        kl = (positions.distribution.exp() * (positions.distribution - positions.ref_distribution)).sum(-1)
        return kl, {"exact_kl": kl}


class PreferFirst(Term):
    needs = ("distribution", "reward")

    def __call__(self, positions):
        return -positions.columns["reward"] * positions.distribution[:, 0], {"legal": positions.legal.sum(-1)}


class ReinforceByDecision(Loss):
    needs = ("distribution",)

    def __call__(self, positions):
        return -positions.advantage * positions.logprob, {}


def test_an_exact_kl_term_settles_at_the_softmax_of_the_rewards():
    policy, view = TrainableTable(), sparring.View(observation="o", actions=["x", "y"])
    learner = learner_of(policy, learning_rate={"start": 0.1, "end": 0, "over": 150}, terms=[ExactKL(coef=2)])
    for _ in range(150):
        wins = round(1000 * policy.distribution("a", view)[0])  # the expected count, so there is no sampling noise
        metrics = update(learner, bandit([1] * wins + [0] * (1000 - wins), "x" * wins + "y" * (1000 - wins)))
    x, y = policy.distribution("a", view)
    assert np.log(x / y) == pytest.approx(1 / 2, abs=0.02)
    assert metrics["exact_kl"] == pytest.approx(x * np.log(2 * x) + y * np.log(2 * y), abs=1e-4)


def test_a_term_reaches_actions_that_were_not_taken_and_rows_of_any_width(gradients):  # noqa: F811
    steps = bandit([1, 1], "yy").with_columns({"observation": ["two", "three"], "legal": [["x", "y"], ["x", "y", "z"]]})
    metrics = update(learner_of(TrainableTable(), estimator="grpo", terms=[PreferFirst(coef=6)]), steps)
    assert_allclose(gradients[0][:5], [-1.5, 1.5, -2, 1, 1])  # 6 / 2 rows * (p - [1, 0, ...])
    assert metrics["legal"] == 2.5


@pytest.mark.parametrize("kind", ["trainable-table", "network", "model"])
def test_a_loss_by_decision_has_the_gradient_of_the_one_by_token(tiny, gradients, kind):  # noqa: F811
    for loss in ("reinforce", ReinforceByDecision()):
        spec = f"hf:{tiny()}(token_budget=1)" if kind == "model" else kind
        policy = sparring.load_policy(spec, sparring.load_game("leduc"))
        learner = learner_of(policy, loss=loss)
        with policy.learning():
            played = sparring.play("leduc", policy, episodes=6)
            update(learner, played.steps)
    assert gradients[0].norm() > 1e-3
    assert_allclose(gradients[1], gradients[0], atol=1e-5)


def test_a_models_distribution_is_the_one_that_it_plays(tiny):
    class Record(Term):
        needs = ("distribution",)

        def __call__(self, positions):
            seen.append(positions.distribution.detach().exp())
            return torch.zeros_like(positions.logprob), {}

    seen, policy = [], sparring.load_policy(f"hf:{tiny()}")
    learner = learner_of(policy, terms=[Record], learning_rate=0)
    state = sparring.load_game("leduc").start(0)
    steps = sparring.play("leduc", policy, episodes=200).steps
    view = state.view("player_0")
    update(learner, steps.take(steps["observation"] == view.observation))
    [expected] = policy.probabilities([sparring.Request(view=view, agent="player_0")])
    assert_allclose(seen[0][0], expected, atol=1e-5)


def test_a_run_with_a_scheduled_term_resumes_exactly(tmp_path):
    terms = [{"kind": f"{__name__}:ExactKL", "coef": {"start": 1, "end": 0.1, "over": 4}}]
    recipe = {"game": "kuhn", "policy": "network", "learner": {"terms": terms}, "episodes": 16, "updates": 4}
    whole = sparring.train(recipe, out=tmp_path / "whole")
    sparring.train(recipe | {"updates": 2}, out=tmp_path / "parts")
    resumed = sparring.train(resume=tmp_path / "parts", settings={"updates": 4})
    assert resumed.metrics == whole.metrics
    assert whole.metrics["exact_kl"] > 0
    last = max(run_contents(whole.path)["weights"])
    assert run_contents(resumed.path)["weights"][last] == run_contents(whole.path)["weights"][last]


class Mean(Term):
    def __call__(self, positions):
        return positions.logprob.mean(), {}


class LogsAColumn(Term):
    def __call__(self, positions):
        return positions.logprob, {"logprob": positions.logprob[:, None]}


class Detached(Term):
    def __call__(self, positions):
        return positions.logprob.detach(), {}


class DetachedDistribution(Term):
    needs = ("distribution",)

    def __call__(self, positions):
        return positions.distribution.detach()[:, 0], {}


class NoComma(PreferFirst):
    needs = "distribution"


class Unknown(PreferFirst):
    needs = ("distrbution",)


class Forgetful(ExactKL):
    needs = ()


class Textual(PreferFirst):
    needs = ("action",)


class Undecorated(Mean):
    power: float = 2.0


@pytest.mark.parametrize(
    ("term", "message"),
    [
        (Forgetful, "only if it is named in the class's `needs`"),
        (Textual, "does not hold numbers"),
        ({"kind": Undecorated, "power": 1}, "Put @dataclass"),
        (Mean, r"Mean must return a tensor with one value for each position.*the shape \(\) for 2 positions"),
        (LogsAColumn, "LogsAColumn must return.*a dict of such tensors"),
        (Detached, "Detached returned values without a gradient"),
        (DetachedDistribution, "DetachedDistribution returned values without a gradient"),
        (NoComma, "NoComma.needs must be a tuple"),
        (Unknown, "distrbution"),
        ("ppo-clip", "must subclass sparring.learn.losses.Term"),
    ],
)
def test_a_wrong_term_is_told_what_is_wrong(term, message):
    with pytest.raises(SparringError, match=message):
        update(learner_of(TrainableTable(), terms=[term]), bandit([1, 0], "xy"))


def test_a_term_may_only_log():
    class Logging(Term):
        def __call__(self, positions):
            return torch.zeros_like(positions.logprob), {"probability": positions.logprob.exp()}

    metrics = update(learner_of(TrainableTable(), terms=[Logging]), bandit([1, 0], "xy"))
    assert metrics["probability"] == pytest.approx(0.5)


def test_an_entropy_that_was_not_asked_for_is_none_and_not_zero():
    seen = []

    class Peeking(Term):
        def __call__(self, positions):
            seen.append(positions.entropy)
            return positions.logprob, {}

    update(learner_of(TrainableTable(), terms=[Peeking]), bandit([1, 0], "xy"))
    assert seen == [None]


def test_free_text_has_no_distribution(tiny):
    policy = sparring.load_policy(f"hf:{tiny()}(mode=reason, max_new_tokens=2)")
    with pytest.raises(SparringError, match="choose mode"):
        update(learner_of(policy, terms=[PreferFirst]), sparring.play("kuhn", policy, episodes=2).steps)
