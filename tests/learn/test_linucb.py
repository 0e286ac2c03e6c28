"""LinUCB, and the game `consult`."""

import numpy as np
import pytest

import sparring
from sparring import Request, SparringError, Steps, View
from sparring.learn.algorithms.base import LearnerContext, build_learner
from tests.networks.toys import assert_resumes_exactly


def attached(alpha):
    policy, learner = sparring.load_policy(f"linucb(alpha={alpha})"), build_learner("linucb")
    learner.attach(policy, LearnerContext())
    return policy, learner


def play(policy, learner, view, pay):
    [decision] = policy.act([Request(view=view, agent="a")])
    row = {"episode": 0, "agent": "a", "action": decision.action, "reward": pay(decision.action)}
    learner.learn(Steps([row | decision.columns]))
    return decision.action


@pytest.mark.parametrize(("alpha", "expected"), [(1, (8, 15)), (0, (100, 1000))])
def test_how_often_the_worse_of_two_peers_is_chosen(alpha, expected):
    policy, learner = attached(alpha)
    view, pays = View(observation="Whom?", actions=["worse", "better"]), {"worse": 0.4, "better": 0.6}
    chosen = [play(policy, learner, view, pays.get) for _ in range(1000)]
    assert (chosen[:100].count("worse"), chosen.count("worse")) == expected


def test_with_features_it_chooses_as_the_textbook_loop_does():
    rng, (policy, learner) = np.random.default_rng(0), attached(0.5)
    grams, sums = [np.eye(5) for _ in range(3)], np.zeros((3, 5))
    for _ in range(60):
        before, own, after, rewards = rng.random(1), rng.random((3, 2)), rng.random(1), rng.random(3)
        entities = [("self", 1, 1), ("action", 3, 2), ("other", 1, 1)]
        view = View(observation="", actions=[*"012"], features=[*before, *own.ravel(), *after], entities=entities)
        xs, inverses = [np.array([1, *before, *after, *x]) for x in own], np.linalg.inv(grams)
        best = np.argmax([m @ b @ x + 0.5 * np.sqrt(x @ m @ x) for m, b, x in zip(inverses, sums, xs, strict=True)])
        assert play(policy, learner, view, dict(zip("012", rewards, strict=True)).get) == str(best)
        grams[best] += np.outer(xs[best], xs[best])
        sums[best] += rewards[best] * xs[best]


def test_it_finds_the_best_peer_only_with_its_bonus(tmp_path):
    settings = {"updates": 30, "evaluate.every": 30, "evaluate.episodes": 20}
    runs = [sparring.train("mace", out=tmp_path / str(x), settings=settings | {"policy.alpha": x}) for x in (0, 1)]
    greedy, exploring = (run.metrics["eval/game/regret"] for run in runs)
    assert exploring < 0.1 < 0.4 < greedy  # the best peer has 0.9, and the first 0.4
    assert sparring.play("consult", runs[1].path, episodes=20).returns["player_0"] > 8
    with pytest.raises(SparringError, match="trained on"):
        sparring.load_policy(runs[1].path).act(
            [Request(view=View(observation="", actions=["peer 1"]), agent="player_0")]
        )


def test_it_resumes_exactly(tmp_path):
    settings = {"game.shuffle": True, "updates": 4, "episodes": 2, "steps_every": 1, "evaluate.episodes": 2}
    assert_resumes_exactly(tmp_path, "mace", settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learner": "policy-gradient"}, "Set learner=linucb"),
        ({"policy": "trainable-table"}, "Set policy=linucb"),
        ({"warm_start.teacher": "random", "warm_start.updates": 1}, "linucb"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, settings, message):
    with pytest.raises(SparringError, match=message):
        sparring.train("mace", out=tmp_path, settings=settings)


def test_a_peer_pays_its_skill_and_its_features_are_distances():
    returns = [sparring.play("consult(rounds=50)", lambda view, n=n: f"peer {n}", episodes=4) for n in (2, 3)]
    assert [own.returns["player_0"] / 50 for own in returns] == pytest.approx([0.3, 0.9], abs=0.04)
    assert [own.results.metrics()["regret"] for own in returns] == pytest.approx([0.6, 0])
    state = sparring.load_game("consult(skills=[1, 0, 1], own_skill=1, rounds=4)").start(0)
    assert state.step({"player_0": "peer 3"}).rewards == {"player_0": 1}
    assert state.view("player_0").features == (0.25, 0, 0.5, 0, 1, 1, 0, 0, 0.5, 1)
