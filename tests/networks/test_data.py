"""A table to learn from: how it is read, what is refused, and stopping early."""

import json

import pandas as pd
import pytest

import sparring
from sparring import SparringError, Steps
from sparring.runs import Run
from tests.helpers import run_contents
from tests.networks.test_vector_env import Stroll
from tests.networks.toys import Arms, Parabola, assert_resumes_exactly, recipe

SAC = {"kind": "sac", "gradient_steps": 2, "batch_size": 16, "warmup": 0}
CLONE = {"kind": "clone", "gradient_steps": 20, "learning_rate": 0.03}


@pytest.fixture(scope="module")
def rows():
    return sparring.play(Stroll(), "random", episodes=6).steps.rows()


def train(path, data, game=None, learner=SAC, **settings):
    return sparring.train(recipe(game, learner, data=data, **{"updates": 1, "episodes": 2} | settings), out=path)


def saved(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action": "jump"}, "has the action 'jump'. The game has back, stay, on"),
        ({"action": None}, "has the action None"),
        ({"action": "on", "legal": ["stay"]}, "has the action 'on', which is not legal there"),
        ({"legal": ["stay", "on", "fly"]}, "has in 'legal' the action 'fly'"),
        ({"features": [1, 2]}, "has 2 numbers in 'features', and the game has 1"),
        ({"features": None}, "has 0 numbers in 'features'"),
        ({"features": [1e300]}, "has a value in 'features' that is not a finite number"),
        ({"global_features": [1]}, "has 1 numbers in 'global_features', and the game has 2"),
        ({"agent": "c"}, "has the agent 'c'. The game has a, b"),
        ({"terminated": True}, "ends its episode, but its agent acts again"),
    ],
    ids=str,
)
def test_a_row_that_does_not_fit_is_named(tmp_path, rows, change, message):
    """Also behind an episode that failed, and whichever episodes are held out."""
    rows = [rows[0] | {"episode": -1, "failed": True, "features": []}, *rows[:2], rows[2] | change, *rows[3:]]
    with pytest.raises(SparringError, match=f"log.jsonl: Row 4 {message}"):
        train(tmp_path / "run", {"path": saved(tmp_path / "log.jsonl", rows), "held_out": 0.5}, Stroll())
    assert not (tmp_path / "run").exists()


def test_a_missing_agent_is_named(tmp_path, rows):
    with pytest.raises(SparringError, match="Row 3 has no row of b beside it, in episode 0"):
        train(tmp_path, rows[:3] + rows[4:], Stroll())
    with pytest.raises(SparringError, match="No row of the data has the agent b"):
        train(tmp_path, rows[::2], Stroll())
    with pytest.raises(SparringError, match="no column 'agent', and the game has a, b"):
        train(tmp_path, Steps(rows).without("agent"), Stroll())


@pytest.mark.parametrize("action", [[1.5], [0, 0], "left"], ids=str)
def test_an_action_outside_the_box_is_named(tmp_path, action):
    log = {"episode": [0, 1], "reward": [0, 0], "features": [[1], [1]], "action": ["[1.00001]", str(action)]}
    with pytest.raises(SparringError, match=r"Row 2 has the action .* The game takes \[-1 to 1\]"):
        train(tmp_path, pd.DataFrame(log), Parabola())


def test_rewards_are_needed_only_by_those_who_read_them(tmp_path, rows):
    unpaid = pd.DataFrame(rows).drop(columns="reward")
    with pytest.raises(SparringError, match="sac needs rewards"):
        train(tmp_path, unpaid, Stroll())
    assert_resumes_exactly(tmp_path, recipe(Stroll(), CLONE, data=unpaid, updates=3))


def test_every_way_to_save_a_log_gives_the_same_run(tmp_path):
    steps = sparring.play("gym:CartPole-v1", "random", episodes=3).steps
    frame = pd.DataFrame(steps.rows())[["episode", "features", "action", "reward"]]
    frame.assign(action=(frame.action == "right") * 1.0).to_csv(tmp_path / "numbered.csv", index=False)
    frame.rename(columns={"action": "move", "features": "obs"}).to_json(
        tmp_path / "own.jsonl", orient="records", lines=True, double_precision=15
    )
    sources = [steps, frame, tmp_path / "numbered.csv"]
    sources += [{"path": tmp_path / "own.jsonl", "columns": {"action": "move", "features": "obs"}}]
    runs = [train(tmp_path / str(i), data, "gym:CartPole-v1", CLONE) for i, data in enumerate(sources)]
    assert all(run_contents(run.path) == run_contents(runs[0].path) for run in runs)


def test_a_run_resumes_after_its_file_is_gone(tmp_path, rows):
    whole = train(tmp_path / "whole", saved(log := tmp_path / "log.jsonl", rows), Stroll(), updates=2)
    train(tmp_path / "part", str(log), Stroll())
    log.unlink()
    assert sparring.train(resume=tmp_path / "part", settings={"updates": 2}).history == whole.history


def test_a_log_needs_no_game(tmp_path):
    log = sparring.play(game := Parabola(bound=2.0), "random", episodes=300).steps
    kept = log.take([abs(action[0] - 1) < 0.5 for action in log["action"]])
    run = train(tmp_path / "run", kept, learner=CLONE, updates=5)
    assert sparring.play(game, f"{run.path}(temperature=0)").steps["action"][0] == pytest.approx([1], abs=0.1)
    with pytest.raises(SparringError, match="needs a `game` beside its `data`"):
        train(tmp_path / "online", kept)


def test_held_out_likelihood_is_of_episodes_that_are_not_learnt_from(tmp_path, caplog):
    """Each episode has an action of its own, so what is learnt from the others makes it less likely."""
    log = [{"episode": n, "features": [1], "action": move} for n, move in enumerate("abcd")]
    data = {"path": log, "held_out": 0.25, "patience": 2}
    run = train(tmp_path, data, Arms((0, 0, 0, 0)), CLONE, updates=50, evaluate={"every": 1, "episodes": 2})
    scores = [row["held_out_logprob"] for row in run.history]
    assert scores == sorted(scores, reverse=True) == [row["score"] for row in run.history]
    assert (scores[0], len(scores), Run(tmp_path).checkpoint("best").update) == (pytest.approx(-1.386, abs=0.03), 3, 0)
    assert "Stopped early" in caplog.text
    assert Run(tmp_path).finished(50)
    assert sparring.train(resume=tmp_path).history == run.history


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"policy": "random", "patience": 2}, "set data.held_out"),
        ({"policy": "random", "episodes": 1, "held_out": 0.5}, "has one episode"),
        ({"policy": "random", "episode": 5}, "Did you mean 'data.episodes'"),
        ({"held_out": 0.5}, "needs the `path` of a table"),
        ("absent.csv", "absent.csv"),
    ],
)
def test_bad_settings(tmp_path, data, message):
    with pytest.raises(SparringError, match=message):
        train(tmp_path, data, Arms())
