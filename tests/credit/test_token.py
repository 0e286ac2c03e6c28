"""Worked examples and reductions for the token- and segment-level estimators."""

from math import exp, log, sqrt, tanh

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import fisher_exact

from sparring import SparringError, Steps
from sparring.credit.token.ktae import _fisher
from tests.credit.tables import advantages, columns_of, random_rows
from tests.helpers import make_steps


def per_token(spec, steps, column="token_advantages"):
    return np.concatenate(columns_of(spec, steps)[column]).astype(float)


def test_token_gae_is_gae_with_a_row_for_each_token():
    rows = random_rows(0)[::-1]
    tokens = [
        row | {"turn": 10 * row["turn"] + t, "value": value, "reward": row["reward"] * (t + 1 == len(row["tokens"]))}
        for row in rows
        for t, value in enumerate(row["token_values"])
    ]
    settings = "(gamma=0.9, lam=0.7, whiten=true)"
    assert_allclose(per_token(f"token-gae{settings}", rows), advantages(f"gae{settings}", tokens))


def test_vapo_adapts_lam_to_the_length_but_not_for_the_critic():
    steps = make_steps([[1]], token_values=[[0.0] * 40])  # lam = 1 - 1 / (0.05 * 40)
    assert_allclose(per_token("vapo", steps), 0.5 ** np.arange(39, -1, -1))
    assert_allclose(per_token("vapo", steps, "token_value_targets"), 1)
    assert per_token("vapo", make_steps([[1]], token_values=[[0.0] * 3])).tolist() == [0, 0, 1]


def test_t_ppo_trains_the_policy_but_not_the_critic_on_unfinished_episodes():
    got = columns_of("t-ppo", make_steps([[0], [1]], token_values=[[1.0, 3.0]] * 2, truncated=[True, False]))
    assert got["token_advantages"] == [[2, 0], [0, -2]]
    assert got["token_value_targets"] == [[None, None], [1, 1]]


def test_ktae_pushes_only_the_ids_that_tell_success_from_failure():
    steps = make_steps([[1], [0]], tokens=[[1, 9], [2, 9]])
    assert_allclose(per_token("ktae", steps), np.array([1, 0, -1, 0]) + np.array([1, 1, -1, -1]) * sqrt(0.5), atol=1e-5)


def test_ktae_on_an_id_that_both_sides_hold():
    steps = make_steps([[1], [1], [0], [0]], tokens=[[1], [1], [1], [2]])
    gain = 1 - 0.75 * (log(3, 2) - 2 / 3)  # Fisher's p is 1, so F is 0
    good, bad = 3 * 1 / (1 + 1 + 1), 3 * 0.5 / (0.5 + 1 + 1)
    bonus = tanh((np.pi / 4 + good / bad - bad / good) * gain / 4)
    assert per_token("ktae", steps)[0] == pytest.approx(sqrt(0.75) + bonus, abs=1e-5)


def test_fishers_test_is_exact():
    for good, bad in np.ndindex(4, 6):
        p = fisher_exact([[good, bad], [3 - good, 5 - bad]]).pvalue
        assert _fisher(good, bad, 3, 5) == pytest.approx(0 if p > 1 - 1e-9 else exp(-2 * p))


def test_spo_chain_cuts_across_turns_and_skips_sure_tokens():
    sure, unsure = log(0.99), log(0.5)
    table = {"episode": [0, 0], "reward": [0, 1], "token_logprobs": [[sure, unsure, unsure], [unsure, sure, unsure]]}
    steps = Steps(table | {"branch_values": [[None, 0.25, None], [0.75, None, None]]})
    got = columns_of("spo-chain(interval=2)", steps)
    assert got["token_advantages"] == [[0, 0.5, 0.5], [0.25, 0, 0.25]]
    assert got["token_mask"] == [[False, True, True], [True, False, True]]
    with pytest.raises(SparringError, match="no number at a cut"):
        advantages("spo-chain(interval=1)", steps)


def test_a_tree_of_depth_one_is_dr_grpo():
    assert_allclose(advantages("spo-tree", random_rows(0)), advantages("dr-grpo", random_rows(0)), atol=1e-12)


@pytest.mark.parametrize("kind", [int, float, str])
def test_a_node_is_the_plain_mean_of_its_children(kind):
    # Episode 0 forks before turn 1 into itself, 2 and 4; 2 forks before turn 2 into itself and 3.
    # So V is 6 at 2's fork, (0 + 6 + 3) / 3 = 3 at 0's, and (3 + 1) / 2 = 2 at the root.
    episodes = [[0, 0, 0], [1], [0, 0, 4], [0, 0, 8], [0, 3]]
    steps = make_steps(episodes, parent_episode=[None, None, *map(kind, (0, 2, 2))], parent_turn=[None, None, 1, 2, 1])
    got = columns_of("spo-tree", steps.with_columns({"turn": [0, 1, 2, 0, 0, 1, 2, 0, 1, 2, 0, 1]}))
    assert got["advantage"] == [1, -3, -3, -1, 0, 3, -2, 0, 0, 2, 0, 0]
    assert np.flatnonzero(~np.concatenate(got["token_mask"])).tolist() == [4, 7, 8, 10]


def test_a_tree_with_a_cycle_is_refused():
    with pytest.raises(SparringError, match="descends from itself"):
        advantages("spo-tree", make_steps([[0], [1]], parent_episode=[1, 0], parent_turn=[1, 1]))


def test_progress_advantage_is_the_soft_advantage_at_the_optimum():
    worth, reference, beta = np.array([1.0, 0.0, 2.0]), np.array([0.5, 0.3, 0.2]), 0.5
    odds = reference * np.exp(worth / beta)
    steps = make_steps([[0]] * 3, logprob=np.log(odds / odds.sum()), ref_logprob=np.log(reference))
    assert_allclose(advantages("progress-advantage(beta=0.5)", steps), worth - beta * np.log(odds.sum()))


@pytest.mark.parametrize(("aggregate", "expected"), [("mean", 1), ("last", -2), ("min", 2), ("max", 0)])
def test_each_model_is_summarised_before_subtracting(aggregate, expected):
    steps = make_steps([[0], [0]], token_logprobs=[[-1, -3], []], ref_token_logprobs=[[-5, -1], []])
    assert advantages(f"progress-advantage(aggregate={aggregate})", steps) == [expected, 0]


@pytest.mark.parametrize(("score", "expected"), [("sum", 55), ("last", 0), ("lowest-tenth", 0.5)])
def test_an_episodes_progress_score(score, expected):
    steps = Steps({"episode": [0] * 11, "reward": [0] * 11, "logprob": [0] * 11, "ref_logprob": np.arange(-10, 1)})
    assert columns_of(f"progress-advantage(score={score})", steps)["progress_score"] == [expected] * 11


def test_capo_floors_each_token_and_a_later_estimator_drops_them():
    steps = make_steps([[1]], token_values=[[3.0, 0.0]], progress=[0])
    got = columns_of("capo(estimator=token-gae)", steps)
    assert (got["token_advantages"], got["advantage"]) == ([[0, 1]], [0.5])
    assert "token_advantages" not in columns_of("grpo", got)
