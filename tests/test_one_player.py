"""The user of a task reads of rewards and tasks, and never of seats or opponents."""

import re
import shutil
from pathlib import Path

import pytest

import sparring
from sparring.learn.evaluator import logging_as_before
from sparring.runs import Run
from tests.helpers import ROOT, cli_here

OF_RIVALS = re.compile(r"\bseat(?:s|ed|ing)?\b|self-play|opponent|rival|vs_|against (?:it)?self", re.IGNORECASE)
CAST = """
user = "cast.py:user"
judge = "cast.py:judge"
rubric = "Is it {capital}?"
scores = { no = 0, yes = 1 }
"""
RECIPE = """
updates = 1
episodes = 2
group_size = 2
evaluate.episodes = 2
policy = { kind = "hf", max_new_tokens = 2, layers = 1 }
"""


@pytest.fixture(autouse=True)
def among_the_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples/tasks", tmp_path / "tasks"))


def said(*arguments):
    done = cli_here(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("task", ["shop.toml", "with-cast.toml"])
def test_no_command_or_page_speaks_of_rivals(task, tiny):
    Path("cast.py").write_text("def user(view): return '[END]'\ndef judge(view): return 'yes'\n")
    Path("with-cast.toml").write_text(Path("capitals.toml").read_text() + CAST)
    Path("recipe.toml").write_text(RECIPE)
    recipe = ["recipe.toml", f"--set=game={task}", f"--set=policy.model={tiny()}"]
    texts = {
        "check": said("check", task, "--episodes=2"),
        "play": said("play", task, "random", "--episodes=2", "--out=steps.parquet"),
        "train": said("train", *recipe, "--out=run"),
        "resume": said("train", "--resume=run", "--set=updates=2", "--json"),
        "eval": said("eval", task, "run", "random", "--tasks=2", "--repeats=2"),
        "compare": said("compare", *recipe, "--vary=learner.estimator=grpo", "--seeds=1", "--out=grid"),
        "report": said("report", "steps.parquet"),
    }
    files = ["run/metrics.jsonl", "run/report.html", "grid/report.html", "steps.html"]
    texts |= {file: Path(file).read_text("utf-8") for file in files}
    assert {name: found for name, text in texts.items() if (found := OF_RIVALS.findall(text))} == {}
    assert "eval/return " in texts["train"]


def test_a_task_too_large_for_an_exact_score_is_judged_by_its_mean_return():
    settings = ["updates=0", "evaluate.max_states=3", "evaluate.episodes=2"]
    text = said("train", "maze-table", "--out=run", *(f"--set={setting}" for setting in settings))
    assert "its score is the mean return." in text
    assert not OF_RIVALS.search(text)


def test_opponents_that_are_named_for_a_lone_player_get_a_warning(caplog):
    settings = {"updates": 0, "evaluate.opponents": ["random"], "evaluate.episodes": 2}
    assert "vs_random/return" in sparring.train("maze-table", out="run", settings=settings).metrics
    assert "maze has one player, so it meets none of evaluate.opponents" in caplog.text


def test_a_run_of_the_first_release_keeps_one_curve_over_its_resumes():
    run = shutil.copytree(ROOT / "tests/releases/0.1.0/runs/segments", "run")
    for updates in (2, 3, 4):  # the first makes no checkpoint, so the second still starts from the release's
        history = sparring.train(resume=run, settings={"updates": updates}).history
    assert [row["update"] for row in history if "vs_self/return" in row] == [0, 2, 3, 4]
    assert not any(name.startswith("eval/") for row in history for name in row)
    page = Path(run, "report.html").read_text("utf-8")
    assert re.findall(r"<figcaption>(Return (?:in evaluation|against).*?)<", page) == ["Return in evaluation"]


def test_a_comparison_of_the_first_release_keeps_its_metric_for_new_seeds_and_variants():
    settings = {"updates": 1, "episodes": 8, "evaluate.max_states": 4, "evaluate.episodes": 2}
    vary = {"learner.estimator": ["grpo", "rloo"]}
    compared = sparring.compare("maze-table", vary=vary, settings=settings, seeds=1, metric="eval/return", out="grid")
    [begun], [unbegun] = (variant.runs for variant in compared.variants)
    shutil.rmtree(unbegun)
    (begun / "sparring-run.json").unlink()  # that release kept no record
    for file in (begun / "metrics.jsonl", Path("grid/comparison.json")):
        file.write_text(file.read_text().replace("eval/", "vs_self/"))
    resumed = sparring.compare(resume="grid", seeds=2)
    assert ["vs_self/return" in Run(run).metrics()[-1] for x in resumed.variants for run in x.runs] == [True] * 4


@pytest.mark.parametrize(
    ("named", "logged", "expected"),
    [
        ([], ["exploitability"], []),
        ([], ["vs_self/return"], ["self"]),
        (["self", "random"], ["vs_self/return"], ["self", "random"]),
        ({"maze": ["self", "random"]}, ["vs_self/return"], {"maze": ["self", "random"]}),
        ([], ["kuhn/exploitability", "maze/vs_self/return"], {"maze": ["self"]}),
        ({"kuhn": ["cfr"]}, ["kuhn/vs_cfr/return", "maze/vs_self/return"], {"kuhn": ["cfr"], "maze": ["self"]}),
    ],
)
def test_the_migration_names_self_only_for_the_games_that_logged_it(named, logged, expected):
    assert logging_as_before({"evaluate": {"opponents": named}}, logged) == {"evaluate": {"opponents": expected}}
