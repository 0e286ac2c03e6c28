"""A run stores its evaluations' episodes, prints their intervals, and can evaluate greedily."""

import shutil

import pytest
from scipy.stats import binomtest

import sparring
from sparring.cli.status import TrainingStatus
from sparring.runs import Run
from sparring.tables import Steps
from tests.helpers import cli_here
from tests.report.quiz import train_signs


def stored(path):
    return {int(file.stem): Steps.read(file) for file in Run(path).evaluation_files()}


def test_the_stored_episodes_are_those_that_gave_the_metrics(tmp_path):
    trained = train_signs(tmp_path, **{"evaluate.greedy": False})
    tables = stored(tmp_path)
    assert {n: steps["reward"].mean() for n, steps in tables.items()} == {
        row["update"]: row["eval/return"] for row in trained.history if "score" in row
    }
    assert tables[0]["task"].tolist() == tables[4]["task"].tolist()
    assert len(set(zip(tables[4]["task"], tables[4]["group"], strict=True))) == len(set(tables[4]["task"]))


def test_greedy_changes_the_evaluation_and_not_the_training(tmp_path):
    greedy, sampled = (train_signs(tmp_path / str(x), **{"evaluate.greedy": x}) for x in (True, False))
    assert [row.get("loss") for row in greedy.history] == [row.get("loss") for row in sampled.history]
    first, _, last = stored(greedy.path).values()
    assert set(first["action"]) == {"minus"}  # of equals, the first
    assert (last["reward"] == (last["observation"] != "zero")).all()
    assert set(stored(sampled.path)[0]["action"]) == {"minus", "plus"}


def test_an_exact_evaluation_can_be_greedy(tmp_path):
    """An untrained table is uniform, so both players take the first action, and no pot grows."""
    settings = {"updates": 1, "evaluate.greedy": True}
    first = sparring.train("kuhn-table", out=tmp_path, settings=settings).history[0]
    assert (first["value/player_0"], first["exploitability"]) == pytest.approx((0, 1))
    assert stored(tmp_path) == {}


@pytest.mark.parametrize(
    ("settings", "kept"),
    [({"keep_steps": 3}, [0, 4, 8, 9]), ({"steps_every": 3}, [0, 3, 6, 9]), ({"steps_every": 0}, [0, 9])],
)
def test_they_are_thinned_as_the_steps_are(tmp_path, settings, kept):
    train_signs(tmp_path, updates=9, **{"evaluate.every": 1, "evaluate.episodes": 4}, **settings)
    assert list(stored(tmp_path)) == kept


def test_a_rewind_drops_later_ones_and_force_replaces_only_ours(tmp_path):
    train_signs(tmp_path)
    unbroken = {update: steps.rows() for update, steps in stored(tmp_path).items()}
    Run(tmp_path).rewind(0)
    assert list(stored(tmp_path)) == [0]
    sparring.train(resume=tmp_path)
    assert {update: steps.rows() for update, steps in stored(tmp_path).items()} == unbroken
    (tmp_path / "evaluations/mine.txt").write_text("notes")
    sparring.train("kuhn-table", out=tmp_path, settings={"updates": 1}, force=True)
    assert [path.name for path in (tmp_path / "evaluations").iterdir()] == ["mine.txt"]


def test_a_run_without_them_resumes_and_has_a_page(tmp_path):
    train_signs(tmp_path)
    shutil.rmtree(tmp_path / "evaluations")
    assert "<h2>Evaluation</h2>" not in sparring.report(tmp_path).path.read_text()
    sparring.train(resume=tmp_path, settings={"updates": 6})
    assert list(stored(tmp_path)) == [6]
    assert "<h2>Evaluation</h2>" in Run(tmp_path).report.read_text()


def test_the_printed_interval_counts_each_listed_task_once(tmp_path):
    """A table has never met the four validation wishes, and its first action fits none of them."""
    settings = ["game=shop", "updates=1", "evaluate.greedy=true"]
    printed = cli_here("train", "kuhn-table", "--out", tmp_path, *(f"--set={x}" for x in settings))
    assert set(stored(tmp_path)[1]["reward"]) == {0}
    interval = f"0.0000 [0.000, {binomtest(0, 4).proportion_ci(method='wilson').high:.3f}]"
    assert printed.stdout.count(interval) == 2
    assert f"score {interval}" in printed.stderr


def test_a_mean_over_matches_gets_no_single_matchs_interval():
    row = {"update": 0, "score": 0.5, "vs_a/return": 0.5, "vs_a/low": 0.25, "vs_a/high": 0.75}
    assert TrainingStatus().after(row, 1, 0) == "score 0.5000 [0.250, 0.750]"
    assert TrainingStatus().after(row | {"vs_b/return": 0.5}, 1, 0) == "score 0.5000"


def test_a_greedy_language_model_repeats_itself_and_its_tokens_are_not_stored(tiny, tmp_path):
    task = sparring.Task([{"prompt": "Say something.", "answer": "x"}], lambda reply: len(reply) % 2)
    policy = {"kind": "hf", "model": str(tiny("llama")), "max_new_tokens": 4}
    recipe = {"game": task, "policy": policy, "updates": 1, "episodes": 4, "group_size": 4}
    trained = sparring.train(recipe | {"evaluate": {"episodes": 4, "greedy": True}}, out=tmp_path)
    evaluated, sampled = stored(tmp_path)[0], Steps.read(Run(tmp_path).step_files()[0])
    assert (len(set(evaluated["response"])), len(set(sampled["response"])), trained.policy.temperature) == (1, 4, 1)
    assert ("tokens" in sampled, "tokens" in evaluated, "messages" in evaluated) == (True, False, True)
