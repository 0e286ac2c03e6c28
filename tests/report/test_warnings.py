"""Each warning is given where it applies, and only there."""

import json
import shutil

import pytest

import sparring
from tests.helpers import make_steps

HEALTHY = {"entropy": 0.6, "invalid_rate": 0.0, "groups_without_signal": 1, "loss": 0.1}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = {"updates": 1, "episodes": 16, "group_size": 4, "evaluate.every": 0}
    return sparring.train("kuhn-table", out=tmp_path_factory.mktemp("run"), settings=settings).path


def assert_warns(source, tmp_path, expected):
    written = sparring.report(source, out=tmp_path / "page.html")
    assert len(written.warnings) == written.path.read_text("utf-8").count('<p class="alarm"><strong>') == bool(expected)
    assert expected in "".join(written.warnings)


@pytest.mark.parametrize(
    ("early", "late", "expected"),
    [
        ({}, {}, ""),
        ({"invalid_rate": 0.9, "groups_without_signal": 4, "entropy": None}, {}, ""),
        ({}, {"groups_without_signal": 3}, "In 75% of the latest updates' groups, every advantage is 0"),
        ({}, {"entropy": 0.05}, "The entropy fell from 0.6 to 0.05 nats"),
        ({}, {"entropy": 0.07}, ""),
        ({}, {"entropy": -1.0}, ""),
        ({"liar/entropy": 2}, {"liar/entropy": 0.1}, "The entropy of liar fell from 2 to 0.1"),
        ({"game/entropy": 2}, {"game/entropy": 0}, ""),
        ({}, {"invalid_rate": 0.25}, "not legal: 25% by the trained policy"),
        ({"failed_episodes": 2}, {}, "20 episodes of this run failed"),
        ({}, {"loss": float("nan")}, "The loss was nan at update 10"),
    ],
)
def test_of_a_run(run, tmp_path, early, late, expected):
    copy = shutil.copytree(run, tmp_path / "copy")
    rows = [{"update": update} | HEALTHY | (early if update < 10 else late) for update in range(20)]
    (copy / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert_warns(copy, tmp_path, expected)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({}, ""),
        ({"group": [0, 1, 0, 1]}, "In 100% of the 2 groups under grpo, every advantage is 0"),
        ({"group": [0, 1, 2, 3]}, "Each group has one episode"),
        ({"advantage": [0, 0, 1, -1]}, "In 50% of the 2 groups, every advantage is 0"),
        ({"invalid": [True, False, False, False], "policy": "aabb"}, "not legal: 50% by a."),
        ({"update": [0, 0, 1, 1], "logprob": [-1, -3, -0.1, -0.1]}, "The entropy fell from 2 to 0.1 nats"),
        ({"failed": [True, True, False, False], "error": ["down"] * 4}, "2 episodes of 4 failed"),
    ],
)
def test_of_a_log(tmp_path, columns, expected):
    assert_warns(make_steps([[0], [1], [0], [1]], **{"group": [0, 0, 1, 1]} | columns), tmp_path, expected)


def test_a_real_run_that_learns_nothing_is_told_why(tmp_path):
    settings = {"game": "maze", "max_turns": 1, "updates": 2, "episodes": 8, "evaluate.every": 0}
    trained = sparring.train("maze-table", out=tmp_path / "run", settings=settings | {"group_size": 4})
    assert_warns(trained, tmp_path, "In 100% of the latest updates' groups")
