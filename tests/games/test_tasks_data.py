"""A task's rows and splits, and how a run records it."""

import dataclasses
import json
import re
import subprocess
import sys
import tomllib

import pandas as pd
import polars as pl
import pytest
import tomli_w

import sparring
from sparring import SparringError, Task
from sparring.core import registry
from sparring.games.base import AGENT
from tests.helpers import ROOT

ROWS = [{"prompt": "Agent, 007?", "Reward": "007", "turn": "left"}, {"prompt": "Ünï", "Reward": "1.10", "turn": "1"}]
CHAT = [{"role": "system", "content": "Own."}, {"role": "user", "content": [{"type": "text", "text": "Hi"}]}]


def rows_of(data, **settings):
    seen = []
    task = Task(data, lambda row: seen.append(row) or 0, **settings)
    for seed in range(task.task_count or 50):
        task.start(seed).step({AGENT: ""})
    return seen


def recorded(task):
    return tomllib.loads(tomli_w.dumps(registry.describe("game", task)))


@pytest.mark.parametrize("form", ["jsonl", "json", "columns", "csv", "excel", "parquet", "pandas", "polars"])
def test_fields_keep_their_names_and_values(form, tmp_path):
    frame, path = pd.DataFrame(ROWS), tmp_path / f"rows.{({'columns': 'json', 'excel': 'csv'}).get(form, form)}"
    made = {
        "jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        "json": lambda: frame.to_json(path, orient="records"),
        "columns": lambda: frame.to_json(path),
        "csv": lambda: frame.to_csv(path, index=False),
        "excel": lambda: frame.to_csv(path, index=False, sep=";", encoding="utf-16", lineterminator="\r\n"),
        "parquet": lambda: frame.to_parquet(path),
        "pandas": lambda: frame,
        "polars": lambda: pl.DataFrame(ROWS),
    }[form]()
    assert rows_of(path if made is None else made) == ROWS


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": "a", "answer": 1, "tests": {"x": 1}}, {"prompt": CHAT, "answer": [2.5], "tests": {"y": 2}}],
        [{"prompt": CHAT, "answer": "one row, which holds a list of objects"}],
    ],
)
def test_json_values_of_mixed_types_stay_as_they_are(rows, tmp_path):
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert json.dumps(rows_of(path)) == json.dumps(rows)


def test_a_csv_file_of_one_column(tmp_path):
    (path := tmp_path / "rows.csv").write_text('Prompt\r\na; b\r\n"c, ""d""\ne"\r\nf, g | h\r\n\r\n')
    assert [row["prompt"] for row in rows_of(path)] == ["a; b", 'c, "d"\ne', "f, g | h"]


def test_type_hints_convert_the_cells_of_a_csv_file(tmp_path):
    def reward(total: int, the_names: list[str], limit: float | None, bonus=7):
        return (total, the_names, limit, bonus) == (12, ["a"], None, 7)

    path = tmp_path / "rows.csv"
    pd.DataFrame([{"Prompt": CHAT, "total": 12, "The Names": ["a"], "limit": None}]).to_csv(path, index=False)
    state = Task(path, reward, system="Shared.").start(0)
    assert (state.view(AGENT).rules, state.view(AGENT).observation) == ("Shared.\n\nOwn.", "Hi")
    assert state.step({AGENT: ""}).rewards == {AGENT: 1}
    path.write_text(path.read_text().replace("12", "twelve"))
    with pytest.raises(SparringError, match=r"rows\.csv: Row 1: The field 'total' is 'twelve'"):
        Task(path, reward)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows"),
        ('{"question": "a"}', "The setting `prompt`"),
        ('"a"\n{"prompt": null}', "Row 2: A prompt is text"),
        ('"a"\n{"prompt": "b', "cut off"),
        ('{"prompt": [{"role": "assistant", "content": "5"}]}', "must end with the user's"),
        ('{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}', "needs text"),
    ],
)
def test_bad_rows_are_named(text, message, tmp_path):
    (path := tmp_path / "rows.jsonl").write_text(text)
    with pytest.raises(SparringError, match=rf"rows\.jsonl: .*{message}"):
        rows_of(path)


def test_a_fraction_keeps_equal_prompts_together_and_rows_where_they_were():
    def split(prompts):
        return [{row["prompt"] for row in rows_of(prompts, test=0.25, split=name)} for name in ("train", "test")]

    prompts = [f"Question {number}" for number in range(400)]
    train, test = split(prompts * 2)
    assert sorted([*train, *test]) == sorted(prompts)
    assert 70 < len(test) < 130
    assert split(prompts[:99:-1])[1] == test - set(prompts[:100])
    with pytest.raises(SparringError, match="none of the 1 different prompts"):
        split(["Same"] * 9)


def test_separate_splits():
    task = Task(["a", "b", "c"], lambda: 0, test=["c", "d"])
    assert sorted(sparring.play(task.for_split("test"), lambda view: "", episodes=2).steps["observation"]) == ["c", "d"]
    assert (task.splits, task.split, task.task_count) == (("train", "test"), "train", 3)


def test_a_function_makes_both_splits_from_different_seeds():
    train, test = ({row["prompt"] for row in rows_of(lambda seed: f"{seed}", split=name)} for name in ("train", "test"))
    assert len(train | test) == 100


def test_a_toml_task_is_rebuilt_from_anywhere_until_its_rows_change(tmp_path, monkeypatch):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a", "n": 2}\n')
    (tmp_path / "own.py").write_text("def reward(n):\n    return n\n")
    (tmp_path / "system.txt").write_text("Be brief.\n")
    (tmp_path / "quiz.toml").write_text('data = "rows.jsonl"\nreward = "own.py:reward"\nsystem = "system.txt"\n')
    monkeypatch.chdir(tmp_path)
    tables = [recorded(sparring.load_game("quiz.toml")), recorded(Task("rows.jsonl", "own.py:reward"))]
    monkeypatch.chdir(ROOT)
    (tmp_path / "rows.jsonl").write_bytes(b'{"prompt":"a","n":2}\r\n')
    assert [sparring.play(table, lambda view: "").returns[AGENT] for table in tables] == [2, 2]
    assert (tables[0]["name"], tables[0]["system"]) == ("quiz", "Be brief.")
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a", "n": 3}\n')
    with pytest.raises(SparringError, match=r"rows\.jsonl have changed"):
        sparring.load_game(tables[0])


def test_a_change_to_a_value_that_json_lacks_is_noticed(tmp_path):
    pd.DataFrame({"prompt": ["a"], "day": [pd.Timestamp(2020, 1, 1)]}).to_parquet(path := tmp_path / "rows.parquet")
    table = recorded(Task(path, lambda: 0))
    pd.DataFrame({"prompt": ["a"], "day": [pd.Timestamp(2020, 1, 2)]}).to_parquet(path)
    with pytest.raises(SparringError, match="have changed"):
        sparring.load_game(table)


def test_lambdas_and_closures_are_told_apart():
    def paying(amount):
        return lambda: amount

    tables = [recorded(Task(["a"], reward)) for reward in (lambda: 1, lambda: 2, paying(3), paying(4))]
    assert [sparring.play(table, lambda view: "", episodes=1).returns[AGENT] for table in tables] == [1, 2, 3, 4]


NOTEBOOK = """
import json, sys, sparring
from sparring.core import registry

def double(n: int):
    return 2 * n

if "make" in sys.argv:
    task = sparring.Task([{"prompt": "a", "n": 3}], lambda n: n, [double], judge=lambda view: "pass", rubric="Good?")
if "load" in sys.argv:
    print(sparring.play(json.load(sys.stdin), lambda view: "", episodes=1).returns)
else:
    print(json.dumps(registry.describe("game", task)))
"""


def test_a_task_from_a_notebook_is_found_again_once_it_is_made_again():
    def run(*steps, table=None):
        return subprocess.run([sys.executable, "-c", NOTEBOOK, *steps], input=table, capture_output=True, text=True)

    table = run("make").stdout
    assert f"'{AGENT}': 4.0" in run("make", "load", table=table).stdout
    with pytest.raises(SparringError, match="Run the code that makes the Task again"):
        sparring.load_game(json.loads(table))


def test_a_run_on_a_task_in_memory_runs_and_resumes(tiny, tmp_path):
    task = Task(["a", "b"], lambda reply: len(reply), test=["c"])
    policy = {"kind": "hf", "model": tiny(), "mode": "reason", "max_new_tokens": 4}
    recipe = {"game": task, "policy": policy, "updates": 1, "episodes": 4, "group_size": 2, "evaluate": {"episodes": 2}}
    sparring.train(recipe, out=tmp_path / "run")
    assert sparring.train(resume=tmp_path / "run", settings={"updates": 2}).metrics["update"] == 2


def test_the_guide_shows_the_examples_that_ship_and_every_setting_is_explained():
    page, folder = (ROOT / "docs/how-to/tasks.md").read_text("utf-8"), ROOT / "examples/tasks"
    assert all(path.read_text() in page for path in folder.glob("*.*"))
    assert len((folder / "shop.py").read_text().splitlines()) <= 15
    settings = {field.name for field in dataclasses.fields(Task)} - {*Task.internal}
    in_reference = re.findall(r"(\w+)[,:] ", Task.__doc__.partition("Attributes:")[2])
    assert {name for name in settings if name not in in_reference and f"`{name}`" not in page} == set()


def test_the_examples_pay_for_right_answers():
    def shopper(view):
        if len(view.messages) == 1:
            return "\n".join(f'price("{item}")' for item in view.observation.split()[2:5:2])
        return f"{sum(map(int, view.observation.split()))} euros"

    folder = ROOT / "examples/tasks"
    for split in ("train", "test"):
        assert sparring.play(f"{folder}/shop.toml(split={split})", shopper, episodes=8).returns[AGENT] == 1
    capitals = sparring.play(folder / "capitals.toml", lambda view: "Lima.", episodes=3)
    assert sorted(capitals.results["return"]) == pytest.approx([0.1, 0.1, 1.1])


@pytest.mark.parametrize("prompts", [10, 81, 1000])
def test_a_function_with_few_prompts_poses_none_in_both_splits(prompts):
    def make(seed):
        return {"prompt": f"Double {seed // 2 % prompts}", "id": seed}

    train, test = ({row["prompt"] for row in rows_of(make, split=name)} for name in ("train", "test"))
    assert len(train) >= 8
    assert len(test) >= 2
    assert not train & test
