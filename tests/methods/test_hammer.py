"""HAMMER, its policy `message-network`, and the game `sum`."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import sparring
from sparring import Request, SparringError, load_game, load_policy
from sparring.play.config import EpisodeSpec
from sparring.play.vector import play_vectorised
from tests.networks.toys import Arms, assert_resumes_exactly, recipe, trained


def messaged(**settings):
    return {"kind": "message-network", "hidden": [16], **settings}


@pytest.mark.parametrize(("players", "best"), [(2, -5), (3, -6.667)])
def test_guessing_ones_own_number_earns_the_best_return_without_messages(players, best):
    game = load_game(f"sum(players={players})")
    states = game.initial(np.arange(100_000, dtype=np.uint64) * np.uint64(1_000_003))
    guess = 10 * game.features(states)
    assert game.advance(states, guess, None)[1].mean() == pytest.approx(best, abs=0.05)
    assert abs(game.advance(states, guess.sum(1, keepdims=True).repeat(players, 1), None)[1]).max() < 1e-9


@pytest.mark.slow
def test_messages_beat_the_best_play_without_any(tmp_path):
    sparring.train("sum-hammer", out=tmp_path)
    assert min(sparring.play("sum", f"{tmp_path}(temperature=0)", episodes=200).returns.values()) > -1


@pytest.mark.slow
def test_without_messages_it_learns_no_more_than_can_be_known(tmp_path):
    settings = {"policy.messages": 0, "evaluate.episodes": 2000}
    assert -5.6 < sparring.train("sum-hammer", out=tmp_path, settings=settings).metrics["score"] < -4.8


def test_without_messages_it_is_ppo(tmp_path):
    same = {"gamma": 0.9, "epochs": 2, "entropy_coef": 0.01, "learning_rate": 0.01}
    plain = trained(tmp_path / "a", "sum", {"kind": "ppo", **same}, updates=2)
    mute = trained(tmp_path / "b", "sum", {"kind": "hammer", **same}, updates=2, policy=messaged(messages=0))
    for name, weight in plain.policy.weights().items():
        assert_allclose(mute.policy.weights()[f"actor.{name}"].detach(), weight.detach(), atol=1e-4)


@pytest.mark.parametrize("settings", [{"noise": 2.0, "messages": 2}, {"shared": False}, {"seat_input": False}])
def test_an_update_starts_from_the_probabilities_that_played_and_trains_the_centre(tmp_path, settings):
    game = load_game("sum(players=3)")
    learner = trained(tmp_path, "sum(players=3)", "hammer(learning_rate=0.02)", updates=1, policy=messaged(**settings))
    policy = learner.policy
    specs = [EpisodeSpec(game, dict.fromkeys(game.agents, ("own", policy)), n, n, n) for n in range(8)]
    for steps in (play_vectorised(specs, 100).steps, sparring.play(game, policy, episodes=8).steps):
        steps = steps.take(np.argsort(steps["agent"], kind="stable"))
        rows = learner.trajectories(steps).rows
        logprob = policy.head(*rows.inputs).log_prob(rows.action)
        assert_allclose(logprob.detach(), steps["logprob"], atol=1e-3)
    assert all(bias.abs().sum() > 0 for name, bias in policy.module.centre.named_parameters() if "bias" in name)


def test_the_noisy_channel_is_a_sigmoid_of_standard_normal_draws():
    policy = load_policy(messaged(noise=2.0), "sum")
    drawn = sparring.play("sum", policy, episodes=300).steps["noise_0"]
    assert (drawn.mean(), drawn.std()) == pytest.approx((0, 1), abs=0.12)
    heard = []
    policy.module.actor.register_forward_pre_hook(lambda _, inputs: heard.append(inputs[0][0, -1].item()))
    policy.module(torch.tensor([[0.0, 0.0, 0.0, 0.5]]), torch.tensor([0]))  # a new centre sends 0 for features of 0
    assert heard == pytest.approx([1 / (1 + np.exp(-1))])


def test_a_truncated_row_is_bootstrapped_from_all_next_features(tmp_path):
    game = {"kind": Arms, "players": 2, "terminates": False}
    learner = trained(tmp_path, game, "hammer(epochs=1)", updates=1, episodes=4, policy=messaged())
    rows = learner.trajectories(sparring.play(game, learner.policy, episodes=1).steps).rows
    assert rows.next_features.tolist() == [[1, 1, 1, 0]] * 2
    assert rows.discount.tolist() == pytest.approx([0.95] * 2)


def test_requests_in_any_order_get_the_same_decisions():
    game, policy = load_game("sum"), load_policy(messaged(noise=1.0), "sum")
    requests = [
        Request(view=game.start(n).view(agent), agent=agent, episode=n, seed=2 * n + seat)
        for n in range(3)
        for seat, agent in enumerate(game.agents)
    ]
    order, usual = [3, 0, 5, 1, 4, 2], policy.act(requests)
    assert policy.act([requests[index] for index in order]) == [usual[index] for index in order]


@pytest.mark.slow
def test_a_noisy_run_resumes_exactly(tmp_path):
    assert_resumes_exactly(tmp_path, recipe("sum", "hammer", updates=4, policy=messaged(noise=2.0)))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda path: sparring.exploit("ipd(rounds=2)", messaged()), "does not know its own probabilities"),
        (lambda path: sparring.play("sum", messaged(), "random"), "must play player_0, player_1 together"),
        (lambda path: sparring.play("in-turn(base=trap)", messaged()), "must play player_0, player_1 together"),
        (lambda path: sparring.play("sum", messaged(messages=0, noise=1.0)), "nothing for `noise`"),
        (lambda path: trained(path, "sum", "ppo", policy=messaged()), "Set learner=hammer"),
        (lambda path: trained(path, "sum", "hammer"), "Set policy=message-network"),
        (lambda path: trained(path, "in-turn(base=trap)", "hammer", policy=messaged()), "every agent in every step"),
    ],
)
def test_it_refuses_where_the_centre_lacks_a_view(tmp_path, attempt, message):
    with pytest.raises(SparringError, match=message):
        attempt(tmp_path)
