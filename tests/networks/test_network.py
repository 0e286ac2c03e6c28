import json

import numpy as np
import pytest
import torch

import sparring
from sparring import Outcome, Request, SparringError, Steps, View
from sparring.games import Box
from sparring.runs import Run
from sparring.runs.contents import Links, write_contents
from sparring.runs.workspace import CONTENTS, files_in
from tests.networks.toys import Arms, Parabola, recipe

RATE = {"start": 0.02, "end": 0.001}


class Dial:
    """A game of one's own with a box, and no arrays."""

    agents = ("hand",)

    def start(self, seed):
        return Dial()

    def to_act(self):
        return self.agents

    def view(self, agent):
        return View(observation="", box=Box([0, -5], [1, 5]), features=[1])

    def step(self, actions):
        return Outcome(rewards={"hand": -abs(actions["hand"][1] - 2)}, terminated=True)

    def forfeit(self, agents):
        return Outcome(rewards={"hand": -7}, terminated=True)


@pytest.mark.parametrize(
    ("move", "reward"),
    [([0, 3], -1), (np.float32([1, 2]), 0), ("[0.5, 4]", -2), ("1 -1", -3)]
    + [(move, -7) for move in ([0, 5.1], [0], [0, 1, 2], [0, np.nan], "far", 3, None)],
    ids=str,
)
def test_a_continuous_action_is_numbers_in_the_box(move, reward):
    assert sparring.play(Dial(), lambda view: move, episodes=1).returns == {"hand": reward}


def test_random_play_fills_the_box_and_is_stored_as_lists(tmp_path):
    sparring.play(Dial(), "random", episodes=2000, out=tmp_path / "steps.csv")
    moves = np.stack(Steps.read(tmp_path / "steps.csv")["action"])
    assert moves.mean(0) == pytest.approx([0.5, 0], abs=0.15)
    assert moves.std(0) == pytest.approx(np.array([1, 10]) / 12**0.5, rel=0.05)


@pytest.mark.parametrize("learner", [{"kind": "ppo"}, {"estimator": "state-baseline"}], ids=["ppo", "policy-gradient"])
def test_a_network_learns_a_game_without_arrays(tmp_path, learner):
    run = sparring.train(recipe(Dial(), learner | {"learning_rate": RATE, "epochs": 2}, updates=25), out=tmp_path)
    assert sparring.play(Dial(), f"{run.path}(temperature=0)", episodes=1).returns["hand"] > -0.4


@pytest.mark.parametrize("temperature", [1, 0.5, 0])
def test_actions_are_drawn_from_the_softmax_over_the_legal_ones(temperature):
    policy = sparring.load_policy(f"network(hidden=[], temperature={temperature})", Arms())
    with torch.no_grad():
        policy.module.stacks[0].weight0.copy_(torch.tensor([0.0, 9.0, 1.0]))
    view = View(observation="", actions=["c", "a"], features=[1])
    requests = [Request(view=view, agent="p0", seed=seed) for seed in range(4000)]
    chance = 1 / (1 + np.exp(-1 / temperature)) if temperature else 1
    assert policy.probabilities(requests[:1])[0] == pytest.approx([chance, 1 - chance])
    moves = [decision.action for decision in policy.act(requests)]
    assert (moves.count("c") / 4000, moves.count("b")) == (pytest.approx(chance, abs=0.02), 0)
    with policy.exploring(0, epsilon=0.4):
        moves = [decision.action for decision in policy.act(requests)]
    assert (moves.count("a") / 4000, moves.count("b")) == (pytest.approx(0.2, abs=0.02), 0)


@pytest.mark.parametrize(("setting", "apart"), [({}, True), ({"shared": False}, True), ({"seat_input": False}, False)])
def test_agents_differ_unless_nothing_tells_them_apart(setting, apart):
    policy = sparring.load_policy({"kind": "network", **setting}, game := Arms(players=2))
    first, second = policy.probabilities([Request(view=game.start(0).view(a), agent=a) for a in game.agents])
    assert (first != pytest.approx(second, abs=1e-7)) == apart


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return sparring.train(recipe(Arms(), "ppo", updates=1), out=tmp_path_factory.mktemp("run")).path


@pytest.mark.parametrize(
    ("game", "message"),
    [
        ("kuhn", "made for 1 features and the actions a, b, c, but player_0 has 11 features"),
        (Arms(players=2), "no seat for p1.*seat_input=false"),
        (Parabola(), r"p0 has 1 features and \[-1 to 1\]"),
    ],
)
def test_a_network_refuses_another_game(run, tmp_path, game, message):
    with pytest.raises(SparringError, match=message):
        sparring.play(game, run)
    with pytest.raises(SparringError, match=r"This network (was made for|has no seat)"):
        sparring.train(recipe(game, "sac", policy=str(run), updates=1), out=tmp_path)


def test_an_action_that_it_has_never_met_is_left_out(run, caplog):
    assert set(sparring.play(Arms((1, 2, 3, 4)), run).steps["action"]) == set("abc")
    assert caplog.text.count("never plays 'd'") == 1
    with pytest.raises(SparringError, match="knows none of the actions d"):
        sparring.load_policy(run).act([Request(view=View(observation="", actions=["d"], features=[1]), agent="p0")])


@pytest.mark.parametrize(
    ("game", "learner", "settings", "message"),
    [
        ("maze", "ppo", {}, "maze gives player_0 no `features`"),
        ("kuhn", "ppo", {"policy": "trainable-table"}, "trains a network. Set policy=network"),
        ("kuhn", "mappo", {}, "every agent in every step, and in kuhn it does not for player_1"),
        (Arms(players=2), "qmix", {"roles": {"p1": {"policy": "random"}}}, "in arms it does not for p1"),
        (Arms(), "clone", {"data": [{"episode": 0, "features": [1], "move": "a"}]}, "--column action=NAME"),
        (Arms(), "ppo", {"data": {"policy": "random"}}, "no use for `data`"),
        (Arms(), "policy-gradient", {"data": {"policy": "random"}}, "no use for `data`"),
        (Parabola(), "sd-sac", {}, "entropy_penalty is for listed actions"),
    ],
)
def test_what_cannot_be_trained_is_refused(tmp_path, game, learner, settings, message):
    with pytest.raises(SparringError, match=message):
        sparring.train(recipe(game, learner, **settings), out=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_policy_in_memory_keeps_what_it_has_learnt(tmp_path):
    first = sparring.train(recipe(Arms(), {"kind": "ppo", "learning_rate": 0.03}, updates=5), out=tmp_path / "first")
    again = sparring.train(recipe(Arms(), "ppo", updates=0, policy=first.policy), out=tmp_path / "again")
    assert sparring.play(Arms(), again.path).returns["p0"] > 0.8


def test_a_stored_network_has_a_version_and_a_shape(run):
    with pytest.raises(SparringError, match="has another shape"):
        sparring.load_policy(f"{run}(hidden=[8])")
    path = Run(run).checkpoint("0").path / "network.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    (path.parent / CONTENTS).unlink()
    write_contents(path.parent, files_in(path.parent), Links())  # as a later release would have listed it
    with pytest.raises(SparringError, match="format version 2"):
        sparring.load_policy(f"{run}@0")


@pytest.mark.parametrize(
    ("learner", "sign"),
    [
        ({"kind": "sac", "gamma": 1, "target_rate": 1, "max_value": 500, "gradient_steps": 5}, "a value has reached"),
        ({"kind": "ppo", "learning_rate": {"start": 0, "end": 1e30, "over": 5}}, "is not finite"),
    ],
    ids=["finite", "infinite"],
)
def test_a_diverging_run_stops_and_keeps_its_last_good_checkpoint(tmp_path, learner, sign):
    game, learner = Arms((100, 90), terminates=False), {"learning_rate": 0.05} | learner
    with pytest.raises(SparringError, match=f"Training has diverged: .*{sign}.* What was saved stands"):
        sparring.train(recipe(game, learner, evaluate={"every": 1, "episodes": 2}), out=tmp_path)
    assert 0 < Run(tmp_path).checkpoint().update == Run(tmp_path).metrics()[-1]["update"] < 100
    assert 90 <= sparring.play(game, tmp_path).returns["p0"] <= 100
