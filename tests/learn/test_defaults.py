"""A run that sets nothing but what it wants learns that."""

import tomllib

import pytest

import sparring
from sparring.learn.schedule import Schedule
from tests.helpers import RECIPES

ONLY_AT_THE_ENDS = {"evaluate": {"every": 1000}, "steps_every": 0}


def rates(run):
    return [row["learning_rate"] for row in run.history[1:]]


def test_no_recipe_fixes_the_length_of_a_schedule():
    assert [(name, key) for name, keys in RECIPES.items() for key in keys if key.endswith(".over")] == []


@pytest.mark.parametrize(
    ("recipe", "name", "last"),
    [("kuhn-lm", "entropy_coef", 210), ("ipd-lm", "entropy_coef", 65), ("spread-qmix", "epsilon", 60)],
)
def test_a_fraction_of_a_recipes_run_is_a_whole_number_of_updates(recipe, name, last):
    keys = RECIPES[recipe]
    schedule = Schedule(start=1, end=0, fraction=keys[f"learner.{name}.fraction"])
    assert schedule(last - 1, keys["updates"]) > schedule(last, keys["updates"]) == 0


def test_a_recipes_schedule_follows_updates_and_leaves_out_a_warm_start(tmp_path):
    settings = {"updates": 5, "episodes": 4, "evaluate.every": 0, "warm_start": {"teacher": "random", "updates": 2}}
    run = sparring.train("kuhn-table", out=tmp_path, settings=settings)
    assert rates(run)[2:] == pytest.approx([0.2, 0.1005, 0.001])


@pytest.mark.parametrize(
    ("kind", "more"), [("policy-gradient", {}), ("ppo", {}), ("clone", {"data": {"policy": "random", "episodes": 4}})]
)
def test_a_resume_with_more_updates_stretches_the_schedule(tmp_path, kind, more):
    learner = {"kind": kind, "learning_rate": {"start": 0.04, "end": 0}}
    recipe = {"game": "kuhn", "policy": "network", "learner": learner, "episodes": 4, "evaluate": {"every": 0}, **more}
    sparring.train(recipe | {"updates": 2}, out=tmp_path)
    assert rates(sparring.train(resume=tmp_path, settings={"updates": 5})) == pytest.approx([0.04, 0, 0.02, 0.01, 0])


@pytest.mark.parametrize(("game", "policy", "goal"), [("maze", "trainable-table", 0.9), ("shop", "network", 0.3)])
def test_the_default_learning_rate_learns(tmp_path, game, policy, goal):
    run = sparring.train({"game": game, "policy": policy, "episodes": 32, **ONLY_AT_THE_ENDS}, out=tmp_path)
    assert run.history[0]["score"] < goal / 3
    assert run.metrics["score"] > goal
    assert "start" in tomllib.loads((tmp_path / "config.toml").read_text())["learner"]["learning_rate"]


def test_a_table_clones_its_teacher_at_the_default_learning_rate(tmp_path):
    recipe = {"game": "maze", "policy": "trainable-table", "learner": "clone", "data": {"policy": "bot:solver"}}
    assert sparring.train(recipe | {"updates": 5, **ONLY_AT_THE_ENDS}, out=tmp_path).metrics["score"] > 0.99
