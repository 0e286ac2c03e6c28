from dataclasses import dataclass

import numpy as np
import pytest

import sparring
from sparring import SparringError, Steps
from sparring.games import ArrayGame
from sparring.learn.sources.vector import WithResets
from tests.networks.toys import Arms, assert_resumes_exactly, recipe


@dataclass
class Chain(ArrayGame):
    """Ten choices, of which a wrong one ends the episode. Only the end pays."""

    ticks: int = 10
    agents, moves = ("walker",), ("wrong", "right")

    def initial(self, seeds):
        return np.zeros(len(seeds), int)

    def features(self, states):
        return states[:, None, None] / 10

    def restore(self, features, global_features):
        return np.rint(features[:, 0, 0] * 10).astype(int)

    def advance(self, states, actions, seeds):
        states = states + actions[:, 0]
        return states, 1.0 * (states == 10)[:, None], (states == 10) | (actions[:, 0] == 0)


def walks(*lengths):
    return [{"episode": i, "features": [t / 10], "action": "right"} for i, n in enumerate(lengths) for t in range(n)]


def started(game, share, count, *lengths):
    envs = WithResets(game, Steps([row | {"reward": 0} for row in walks(*lengths)]), share).vector_env(count)
    envs.start(np.arange(count), np.arange(count, dtype=np.uint64))
    return envs


@pytest.mark.parametrize(("share", "chance"), [(0, 0.00098), (0.5, 0.0504), (1, 0.0999)])
def test_uniform_play_reaches_the_end_of_the_chain_far_more_often(share, chance):
    count, draw = 100_000, np.random.default_rng(0)
    envs, going, reached = started(Chain(), share, count, 10), np.arange(count), 0
    while len(going):
        rewards, terminated, _ = envs.step(going, draw.integers(2, size=(len(going), 1)))
        going, reached = going[~terminated[:, 0]], reached + rewards.sum()
    assert reached / count == pytest.approx(chance, abs=4 * (chance / count) ** 0.5)


def test_a_demonstration_is_drawn_first_and_then_a_step_whose_clock_is_kept():
    envs = started(Chain(ticks=4), 1, 20_000, 1, 10)  # steps past the game's limit cannot be started from
    assert np.bincount(envs.states) / 20_000 == pytest.approx([5 / 8, 1 / 8, 1 / 8, 1 / 8], abs=0.015)
    last = envs.states == 3
    assert (envs.step(np.arange(20_000), np.ones((20_000, 1), int)).truncated[:, 0] == last).all()


@pytest.mark.parametrize(("learner", "segment"), [("ppo", 0), ({"kind": "sac", "warmup": 0, "gradient_steps": 1}, 3)])
def test_any_learner_trains_with_resets_resumes_exactly_and_is_evaluated_without(tmp_path, learner, segment):
    settings = {"data": {"path": walks(10), "resets": 1}, "segment": segment, "updates": 3, "steps_every": 1}
    run = assert_resumes_exactly(tmp_path, recipe(Chain(), learner, **settings, evaluate={"every": 3, "episodes": 100}))
    steps = Steps.read(run.path / "steps/000003.parquet")
    assert len({row["features"][0] for row in steps.rows() if row["tick"] == 0}) > 7
    assert run.history[0]["score"] <= 0.02


@pytest.mark.parametrize(
    ("game", "learner", "rows", "message"),
    [
        (Arms(), "ppo", [{"episode": 0, "features": [1], "action": "a"}], r"with restore\(features"),
        (Chain(), "iq-learn", walks(2), "data.resets needs one network"),
        (Chain(), "ppo", [*walks(1), {"episode": 1, "features": [0.15], "action": "right"}], "Row 2 has features that"),
    ],
)
def test_resets_that_cannot_work_are_refused(tmp_path, game, learner, rows, message):
    with pytest.raises(SparringError, match=message):
        sparring.train(recipe(game, learner, data={"path": rows, "resets": 0.5}), out=tmp_path)
