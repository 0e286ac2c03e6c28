from dataclasses import dataclass

import numpy as np
import pytest

import sparring
from sparring import SparringError
from sparring.runs import Run
from tests.networks.toys import Arms, assert_resumes_exactly


@dataclass
class Levers(Arms):
    """The action b pays, if the other agents make it too. Every action also pays a `wage`."""

    pays: tuple = (0.0, 0.0)

    def all_states(self):
        return np.zeros((1, 1))

    def reward_terms(self, states, actions):
        return {"b": 10.0 * actions.all(1, keepdims=True).repeat(self.players, 1), "wage": np.ones(actions.shape)}


def fit(game, moves, learner=None, **settings):
    rows = [
        {"episode": i, "agent": agent, "features": [1.0], "action": move}
        for i, move in enumerate(moves)
        for agent in game.agents
    ]
    learner = {"kind": "equilibrium-fit", **(learner or {})}
    fixed = {"game": game, "policy": "trainable-table", "updates": 6, "evaluate": {"every": 0}}
    return fixed | {"learner": learner, "data": rows} | settings


def weights(run):
    return {row["term"]: (row["weight"], row["stderr"]) for row in Run(run.path).read_reward()[1]["weights"]}


def test_one_agent_gives_logistic_regression_and_a_constant_is_not_identified(tmp_path):
    run = assert_resumes_exactly(tmp_path, fit(Levers(), "a" * 20 + "b" * 80, {"rationality": 2}))
    assert weights(run)["b"] == pytest.approx((np.log(4) / 20, (100 * 0.8 * 0.2) ** -0.5 / 20), rel=0.01)
    assert weights(run)["wage"][1] is None
    assert "not identified</td>" in Run(run.path).report.read_text()
    assert sparring.play(Levers(), run.path, episodes=1).steps["logprob"][0] in [
        pytest.approx(np.log(p), abs=0.01) for p in (0.2, 0.8)
    ]


def test_the_others_play_is_part_of_the_equilibrium(tmp_path):
    """With two others who each play b with chance p, log(p / (1 - p)) = weight * p^2."""
    run = sparring.train(fit(Levers(players=3), "a" * 300 + "b" * 700, {"gamma": 0}), out=tmp_path)
    assert 10 * weights(run)["b"][0] == pytest.approx(np.log(7 / 3) / 0.49, rel=0.01)
    assert Run(run.path).read_reward()[0]["reward"][:2] == pytest.approx([0, np.log(7 / 3)], abs=0.01)


@dataclass
class Leaving(Levers):
    """The action a terminates, and after b the episode is only cut off."""

    def advance(self, states, actions, seeds):
        return states, np.zeros(actions.shape), actions[:, 0] == 0

    def reward_terms(self, states, actions):
        return {"b": actions}


def test_it_bootstraps_on_truncation_and_never_on_termination(tmp_path):
    """Q(a) = 0 and Q(b) = weight + gamma * V, with V = log(1 + exp Q(b))."""
    run = sparring.train(fit(Leaving(), "a" * 200 + "b" * 800, {"gamma": 0.5}), out=tmp_path)
    expected = np.log(4) - 0.5 * np.log(5)
    assert weights(run)["b"][0] == pytest.approx(expected, abs=0.005)


def test_the_recipes_first_step_finds_that_purple_pays_most(tmp_path):
    settings = {"updates": 1, "data.episodes": 3, "evaluate.every": 0}
    metrics = sparring.train("mini-gems-equilibrium-fit", out=tmp_path, settings=settings).metrics
    assert metrics["weight/purple"] > 3 * abs(metrics["weight/own_gem"]) > 0


def test_held_out_episodes_are_scored(tmp_path):
    recipe = fit(Levers(), "b" * 10, evaluate={"every": 1}, updates=1)
    run = sparring.train(recipe | {"data": {"path": recipe["data"], "held_out": 0.2}}, out=tmp_path)
    assert [row["held_out_logprob"] for row in run.history] == pytest.approx(-np.log1p(np.exp([0, -2])), abs=1e-3)


def changed(**methods):
    return type("Changed", (Levers,), methods)()


@pytest.mark.parametrize(
    ("game", "settings", "message"),
    [
        (Arms(), {}, r"needs one ArrayGame with `moves`, all_states\(\)"),
        (Levers(), {"policy": "network"}, "Set policy=trainable-table"),
        (Levers(), {"data": None}, "learns from a step table"),
        (Levers(), {"data": [{"episode": 0, "features": [2.0], "action": "a"}]}, "Row 1 has features that no state"),
        (changed(advance=lambda self, s, a, seeds: (s, a, seeds % 2 == 0)), {}, "nothing to chance"),
        (changed(advance=lambda self, s, a, seeds: (s + 1, a, a[:, 0] < 0)), {}, "does not list"),
        (changed(all_states=lambda self: np.array([[0.0], [1.0]])), {}, "look the same to p0"),
        (changed(reward_terms=lambda self, s, a: {"flat": a[:, 0]}), {}, r"\[episodes, agents\] finite"),
        (changed(legal=lambda self, s: np.zeros((len(s), 1, 2), bool)), {}, "no legal action"),
        (changed(legal=lambda self, s: np.tile([True, False], (len(s), 1, 1))), {}, "Row 2 .* not legal"),
    ],
)
def test_what_cannot_be_fitted_is_refused(tmp_path, game, settings, message):
    with pytest.raises(SparringError, match=message):
        sparring.train(fit(game, "ab", **settings), out=tmp_path)
