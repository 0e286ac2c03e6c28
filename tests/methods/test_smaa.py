"""SMAA, and the game `shared-arms`."""

from dataclasses import replace
from math import log

import numpy as np
import pytest

import sparring
from sparring import Request, SparringError, View, load_game, load_policy
from sparring.policies.smaa import bernoulli_kl, equilibrium


def pulling(*arms):
    return [lambda view, arm=arm: f"arm {arm}" for arm in arms]


def test_the_equilibrium_has_three_players_on_the_best_arm():
    assert equilibrium((0.9, 0.5, 0.2), 4) == ([0, 0, 0, 1], pytest.approx(0.3), 2)
    assert equilibrium((0.2, 0.35, 0.9), 3) == ([1, 2, 2], 0.35, 0)


def test_the_kl_is_bernoullis_and_finite_at_the_ends():
    assert bernoulli_kl(0.5, 0.25) == pytest.approx(log(4 / 3) / 2)
    assert np.isfinite([bernoulli_kl(0, 1), bernoulli_kl(1, 0)]).all()


@pytest.mark.parametrize(
    ("arms", "earned", "regret", "settled"),
    [((0, 0, 0, 1), 0.35, 0, 1), ((0, 0, 0, 0), 0.225, 0.5 - 0.225, 0), ((0, 0, 1, 2), 0.4, (0.3 - 0.2) / 4, 0)],
)
def test_the_returns_and_the_metrics_of_fixed_arms(arms, earned, regret, settled):
    results = sparring.play("shared-arms(rounds=300)", *pulling(*arms), episodes=1).results
    assert results["return"].mean() / 300 == pytest.approx(earned, abs=0.01)
    assert (results["regret"][0], results["equilibrium"][0]) == pytest.approx((regret, settled))


def test_a_player_sees_the_whole_of_a_beta_reward():
    state, seen = load_game("shared-arms(players=2)").start(0), []
    while state.to_act():
        paid = state.step(dict.fromkeys(state.to_act(), "arm 1")).rewards["player_0"]
        *arm, whole, share = state.view("player_0").features
        assert (arm, whole, share) == ([0, 1, 0], 2 * paid, paid)
        seen.append(whole)
    assert (np.mean(seen), np.std(seen)) == pytest.approx((0.5, (0.25 / 11) ** 0.5), abs=0.015)


def without_noise(beta, agent, rounds):
    """The arms that one player pulls if each pays its mean."""
    policy, means = load_policy(f"smaa(beta={beta})", "shared-arms"), (0.9, 0.5, 0.2)
    request, arms = Request(view=View(observation="", features=[0] * 5), agent=agent), []
    for seed in range(rounds):
        [decision] = policy.act([replace(request, seed=seed)])
        arms.append(arm := int(decision.action[-1]))
        view = View(observation="", features=[*np.eye(3)[arm], means[arm], 0])
        request = replace(request, view=view, memory=decision.memory)
    return arms


def test_it_pulls_each_arm_once_and_then_takes_turns():
    first, second = (without_noise(0, agent, 12) for agent in ("player_0", "player_1"))
    assert first[:3] == second[:3] == [0, 1, 2]
    assert (first[4:], second[4:]) == ([0, 0, 0, 1] * 2, [0, 0, 1, 0] * 2)


def test_it_tries_an_empty_arm_from_the_poorest_place_until_the_bound_is_passed():
    arms = np.array(without_noise(0.1, "player_0", 2000))
    tried = np.flatnonzero(arms == 2)
    assert set(tried[tried > 3] % 4) == {2}
    # KL(0.2, 0.3) = 0.02573, and the bound at the end is 1.5714, so it stops with pull 62.
    assert len(tried) in (61, 62)
    assert (arms[6:200:4] == 2).mean() == pytest.approx(0.5, abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(("beta", "episodes", "low", "high"), [(0.1, 6, 0.98, 1), (1, 1, 0.4, 0.7)])
def test_the_share_of_late_rounds_in_equilibrium(beta, episodes, low, high):
    steps = sparring.play("shared-arms(rounds=4000)", f"smaa(beta={beta})", episodes=episodes, max_turns=16_000).steps
    late = np.sort(np.reshape(steps["action"], (episodes, 4000, 4))[:, 3000:])
    shares = (late == ["arm 0", "arm 0", "arm 0", "arm 1"]).all(2).mean(1)
    assert low <= shares.min() <= shares.max() <= high
    if beta < 1:
        assert np.reshape(steps["reward"], (episodes, 4000, 4))[:, 3000:].mean(1) == pytest.approx(0.35, abs=0.015)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: sparring.play("trap", "smaa"), "smaa plays shared-arms"),
        (lambda: load_game("shared-arms(means=[0.5, 1])"), "less than 1"),
        (lambda: load_game("shared-arms").start(0).step({"player_0": "arm 0"}), "player_1 cannot play None"),
    ],
)
def test_bad_input_is_refused(attempt, message):
    with pytest.raises(SparringError, match=message):
        attempt()
