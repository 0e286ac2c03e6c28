"""`clone` and a teacher that sometimes fails."""

import pytest

import sparring
from sparring import SparringError

# The teacher goes left once, and wins. Three times it goes right, and fails.
ROWS = [
    {"episode": episode, "features": [1.0], "action": "right" if episode else "left", "reward": 0 if episode else 0.1}
    for episode in range(4)
    for _ in range(10)
]


def cloned(out, rows=ROWS, **settings):
    learner = {"kind": "clone", "learning_rate": 0.01, "gradient_steps": 40, **settings}
    recipe = {"data": {"path": rows}, "policy": "network", "learner": learner, "updates": 2}
    return sparring.train(recipe, out=out).metrics["loss"]


def test_failures_are_counted_and_min_return_leaves_them_out(tmp_path, caplog):
    assert cloned(tmp_path / "all") == pytest.approx(0.562, abs=0.01)  # the entropy of 1/4 and 3/4
    assert "3 of 4 demonstrations failed" in caplog.text
    caplog.clear()
    rows = [
        *ROWS,
        {"episode": 4, "features": [1.0], "action": "up", "reward": -1},
    ]
    assert cloned(tmp_path / "best", rows, min_return=1) < 0.01
    assert "4 of 5 demonstrations have a return below 1" in caplog.text


def test_among_costs_those_below_the_best_are_counted(tmp_path, caplog):
    cloned(tmp_path / "costs", [row | {"reward": -1 if row["episode"] else -0.5} for row in ROWS], gradient_steps=1)
    assert "3 of 4 demonstrations fall short of the best, with returns down to -10" in caplog.text
    assert "min_return=-5.0" in caplog.text


@pytest.mark.parametrize(("game", "told"), [("tic-tac-toe", True), ("kuhn", False)])
def test_among_rivals_only_a_lost_game_is_a_failure(game, told, tmp_path, caplog):
    recipe = {"game": game, "data": {"policy": "random", "episodes": 10}, "policy": "trainable-table", "updates": 0}
    sparring.train(recipe | {"learner": "clone", "evaluate": {"every": 0}}, out=tmp_path / "run")
    assert ("of 20 demonstrations lost their game" in caplog.text) == told


def test_a_min_return_that_cannot_apply_is_refused(tmp_path):
    with pytest.raises(SparringError, match=r"No episode reaches learner\.min_return=2\. The best has 1\."):
        cloned(tmp_path / "high", min_return=2)
    with pytest.raises(SparringError, match="needs rewards"):
        cloned(tmp_path / "none", [row | {"reward": None} for row in ROWS], min_return=0)
