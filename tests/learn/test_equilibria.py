"""The rules under which self-play converges: their steps in closed form, and the figures that they reach."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import sparring
from sparring import SparringError
from sparring.learn.algorithms.policy_gradient.objective import merged_by_state
from sparring.learn.schedule import Schedule
from sparring.learn.weights import WeightVersions
from sparring.policies.tabular import TrainableTable
from tests.helpers import make_steps
from tests.learn.test_learner import bandit, gradients, learner_of, update  # noqa: F401

ONE_STEP = {"estimator": "reinforce", "optimizer": "sgd", "learning_rate": 1, "max_grad_norm": 0}
VIEW = sparring.View(observation="o", actions=["x", "y", "z"])


def table_with(logits):
    policy = TrainableTable()
    for action, logit in zip("xyz", logits, strict=True):
        policy.assign("a", "o", action, logit)
    return policy


def pulls(rewards, actions):
    return bandit(rewards, actions).with_columns({"legal": [[*"xyz"]] * len(rewards)})


@pytest.mark.parametrize("magnet", ["uniform", "reference"])
def test_a_table_lands_on_the_step_of_mmd_however_often_an_action_was_drawn(magnet):
    start, values = np.array([0.5, -1.0, 0.0]), np.array([2.0, -1.0, 0.0])  # z is never drawn
    policy = table_with(start)
    learner = learner_of(policy, loss=f"mmd(step=0.4, temperature=0.5, magnet={magnet})", epochs=2, **ONE_STEP)
    expected, rho = softmax(start), softmax(start * (magnet == "reference"))
    for _ in range(3):
        update(learner, pulls([1, 2, 3, -1], "xxxy"))
        expected = (expected * rho**0.2 * np.exp(0.4 * values)) ** (1 / 1.2)
        assert_allclose(policy.distribution("a", VIEW), expected / expected.sum())


def test_neurd_moves_each_logit_by_its_regret_unless_it_is_past_the_threshold():
    for logits, free in [([1.0, -1.0, 0.0], [1, 1, 1]), ([2.5, -2.5, 0.0], [0, 0, 1]), ([-2.5, 2.5, 0.0], [1, 1, 1])]:
        policy, values = table_with(logits), np.array([0.3, -0.2, 0.1])
        update(learner_of(policy, loss="neurd", **ONE_STEP), pulls([*values, values[2]], "xyzz"))
        regrets = values - softmax(logits) @ values
        assert_allclose(policy.distribution("a", VIEW), softmax(logits + regrets * free))


def test_ppo_with_an_entropy_bonus_and_the_proximal_term_converges_to_the_step_of_mmd():
    """The paper's objective is maximised by its closed form, with step = 1 / coef."""
    policy, values = table_with([0, 0, 0]), np.array([1.0, -0.5, 0.2])
    settings = {"loss": "ppo-clip(clip_low=1, clip_high=9)", "terms": "proximal-kl(coef=2)", "entropy_coef": 0.4}
    update(learner_of(policy, **settings, **ONE_STEP, epochs=60), pulls(values, "xyz"))
    assert_allclose(policy.distribution("a", VIEW), softmax(0.5 * values / (1 + 0.5 * 0.4)), atol=1e-6)


def test_by_state_a_rare_state_counts_as_much_as_a_common_one(gradients):  # noqa: F811
    columns = {"observation": [*"cccc", "r"], "action": [*"xxxy", "x"], "loss_weight": [1, 1, 2, 4, 0.1]}
    steps = make_steps([[1], [1], [4], [-1], [3]], **columns, agent="a" * 5, legal=[[*"xy"]] * 5, logprob=[-0.7] * 5)
    update(learner_of(TrainableTable(), estimator="reinforce", loss="reinforce(aggregate=state-mean)"), steps)
    common, rare = (0.5 * 2.5 + 0.5 * 1) / 2, 3 / 2  # the sum of share * advantage * (1 - p), in the logit of x
    assert_allclose(gradients[0][:4], np.array([-common, common, -rare, rare]) / 2)


def test_merged_rows_that_keep_their_counts_give_the_gradient_of_the_rows_themselves(gradients):  # noqa: F811
    columns = {"observation": [*"cccc", "r"], "action": [*"xxxy", "x"], "loss_weight": [1, 1, 2, 4, 2]}
    steps = make_steps([[1], [1], [4], [-1], [3]], **columns, agent="a" * 5, legal=[[*"xy"]] * 5, logprob=[-0.7] * 5)
    update(learner_of(TrainableTable(), estimator="reinforce", loss="reinforce(aggregate=state-weighted-mean)"), steps)
    common, rare = (1 + 1 + 8 + 4) / 2, 6 / 2  # the sum of weight * advantage * (1 - p), in the logit of x
    assert_allclose(gradients[0][:4], np.array([-common, common, -rare, rare]) / 10)


@pytest.mark.parametrize("column", ["features", "prompt_tokens"])
def test_rows_that_a_policy_can_tell_apart_are_not_merged(column):
    steps = pulls([1, 2, 6], "xxx").with_columns({column: [[0], [1], [0]], "advantage": [1.0, 2.0, 6.0]})
    merged = merged_by_state(steps, "state-mean").rows()
    assert [(row[column], row["advantage"]) for row in merged] == [([0], 3.5), ([1], 2.0)]


def test_the_logit_penalty_brings_back_an_action_that_the_softmax_has_lost():
    logits, policy = np.array([40.0, -30.0, -10.0]), table_with([40.0, -30.0, -10.0])
    update(learner_of(policy, terms="logit-penalty(coef=0.49)", **ONE_STEP), pulls([0], "x"))
    assert_allclose(policy.distribution("a", VIEW), softmax(logits * (1 - 2 * 0.49)))


@pytest.mark.parametrize(
    ("every", "rate", "expected"), [(0, 1, [0] * 4), (2, 1, [0, 2, 2, 4]), (1, 0.5, [0.5, 1.25, 2.125, 3.0625])]
)
def test_the_reference_moves(every, rate, expected):
    policy, found = table_with([0, 0, 0]), []
    weights = WeightVersions(policy, keep_reference=True, reference_every=every, reference_rate=rate)
    for number in range(1, 5):
        policy.assign("a", "o", "x", number)
        weights.sync(number)
        with weights.reference():
            x, y, _ = policy.distribution("a", VIEW)
        found.append(np.log(x / y))
    assert_allclose(found, expected, atol=1e-12)


def test_a_reference_that_nothing_uses_is_refused():
    with pytest.raises(SparringError, match="reference_every moves a reference that nothing uses"):
        learner_of(TrainableTable(), reference_every=5)


def test_an_inverse_square_root_schedule():
    schedule = Schedule(start=6, end=1.5, shape="inverse-sqrt")
    assert [schedule(update, 100) for update in (1, 4, 9, 100)] == [6, 3, 2, 1.5]


def exploitability(tmp_path, **settings):
    settings |= {"checkpoint_every": 10_000}
    return sparring.train("leduc-exact", settings=settings, out=tmp_path).metrics


@pytest.mark.parametrize(
    ("game", "temperature", "updates", "expected"),
    [
        ("kuhn", 1, 100, "0.029"),
        ("leduc", 5, 100, "0.24"),
        pytest.param("kuhn", 1, 1000, "0.0051", marks=pytest.mark.slow),
        pytest.param("leduc", 5, 1000, "0.067", marks=pytest.mark.slow),
    ],
)
def test_annealed_mmd_gives_the_figures_of_the_authors_code(tmp_path, game, temperature, updates, expected):
    metrics = exploitability(tmp_path, game=game, updates=updates, **{"learner.loss.temperature.start": temperature})
    assert f"{metrics['exploitability']:.2g}" == expected


def test_the_plain_gradient_circles_where_a_moving_reference_converges(tmp_path):
    """Both are exact, so what differs is the rule."""
    learner = {"optimizer": "sgd", "learning_rate": 8, "max_grad_norm": 0, "loss": "reinforce(aggregate=state-mean)"}
    recipe = {
        "game": "kuhn",
        "policy": "trainable-table",
        "exact_gradient": True,
        "updates": 300,
        "evaluate": {"every": 100},
    }
    plain = sparring.train(recipe | {"learner": learner}, out=tmp_path / "plain").metrics
    learner |= {"kl_coef": 0.4, "kl_kind": "k2", "reference_every": 20}
    nash_pg = sparring.train(recipe | {"learner": learner}, out=tmp_path / "nash-pg").metrics
    assert nash_pg["exploitability"] < 0.01
    assert plain["exploitability"] > 0.1


@pytest.mark.parametrize("loss", ["mmd", "neurd"])
@pytest.mark.parametrize("policy", ["network", "model"])
def test_a_network_and_a_model_move_towards_the_better_action(tiny, tmp_path, policy, loss):
    """Facing a bet, a king must call and a jack must fold. The other player is frozen."""
    spec, rate = (f"hf:{tiny()}", 0.003) if policy == "model" else ("network", 0.01)
    recipe = {"game": "kuhn", "policy": spec, "roles": {"player_0": {"policy": "random"}}, "updates": 10}
    history = sparring.train(
        recipe | {"exploration": 0.3, "learner": {"loss": loss, "learning_rate": rate}}, out=tmp_path
    ).history
    assert history[-1]["value/player_1"] > history[0]["value/player_1"] + 0.1
