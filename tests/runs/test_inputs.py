"""A run owns the policies that it stands on, and finds the user's files wherever either has gone."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import tomli_w

import sparring
from sparring import SparringError
from sparring.runs import Run
from tests.helpers import cli_here, run_contents

BRIEF = {"game": "kuhn", "updates": 2, "episodes": 16, "evaluate": {"every": 2, "episodes": 8}}
TABLE = BRIEF | {"policy": "trainable-table", "learner": {"learning_rate": 0.5}}
MODEL = BRIEF | {"evaluate": {"every": 0}, "learner": {"learning_rate": 0.01}}
ESTIMATOR = """import numpy as np
from helper import SIGN

def mine(steps):
    return {"advantage": SIGN * np.asarray(steps["reward"])}
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr("sparring.learn.api.write_report", lambda *_: None)


def steered(base="random", scorer="value-model"):
    return {"kind": "best-of-n", "n": 2, "base": base, "scorer": scorer}


def scoring(policy):
    learner = {"kind": "mc-value", "learning_rate": 0.1}
    return {"policy": policy, "learner": learner, "data": {"policy": "random", "episodes": 20}}


def exploitability(policy):
    return sparring.exploit("kuhn", policy).exploitability


USES = {
    "frozen role": {"roles": {"player_1": {"policy": "A@best"}}},
    "pool member": {"pool": {"every": 1, "fixed": ["A"]}},
    "teacher": {"warm_start": {"teacher": "A", "updates": 3, "learning_rate": 0.1}},
    "opponent": {"evaluate": {"every": 1, "episodes": 40, "opponents": ["A"]}},
    "strategy table": {"roles": {"player_1": {"policy": "table:A/checkpoints/000002/table.json"}}},
    "steered base": scoring(steered("A")),
    "reference": {
        "roles": {"player_1": {"policy": steered(scorer={"kind": "log-ratio", "model": "A", "reference": "A@0"})}}
    },
    "first checkpoint": {"roles": {"player_1": {"policy": steered(scorer="progress-advantage:A")}}},
    "inside a name": {"evaluate": {"every": 1, "opponents": ["best-of-n(base=A, scorer=progress-advantage:A)"]}},
}


@pytest.mark.parametrize("use", USES)
def test_a_resume_is_untouched_by_what_becomes_of_another_run(use):
    sparring.train(TABLE, out="A")
    recipe = TABLE | USES[use] | {"updates": 4}
    whole = run_contents(sparring.train(recipe, out="whole").path)
    sparring.train(recipe, out="B", settings={"updates": 2})
    sparring.train(TABLE, out="A", seed=5, force=True)
    assert run_contents(sparring.train(recipe, out="other").path) != whole
    Path("elsewhere").mkdir()
    assert run_contents(sparring.train(resume=shutil.move("B", "elsewhere"), settings={"updates": 4}).path) == whole


def test_what_a_copy_stands_on_is_copied_too():
    sparring.train(TABLE, out="A")
    sparring.train(BRIEF | scoring(steered("A")), out="B")
    sparring.train(BRIEF | scoring(steered("B")), out="C")
    sparring.train(BRIEF | scoring(steered("random", "C")), out="D")
    before = {name: exploitability(name) for name in "CD"}
    shutil.rmtree("A")
    shutil.rmtree("B")
    assert exploitability("C") == before["C"]
    shutil.rmtree("C")
    assert exploitability("D") == before["D"]


def test_a_run_is_whole_after_git_has_carried_it_and_is_read_without_a_write():
    sparring.train(TABLE, out="A")
    before = exploitability(sparring.train(BRIEF | scoring(steered("A")), out="B").path)
    for file in (file for file in Path("B").rglob("*") if file.is_file() and not file.name.startswith(".")):
        (copy := "clone" / file).parent.mkdir(parents=True, exist_ok=True)
        is_text = file.suffix in (".json", ".jsonl", ".toml")
        copy.write_bytes(file.read_bytes().replace(b"\n", b"\r\n") if is_text else file.read_bytes())
    for folder in "AB":
        shutil.rmtree(folder)
    times = {path: path.stat().st_mtime_ns for path in Path("clone").rglob("*")}
    assert exploitability("clone/B") == before
    assert {path: path.stat().st_mtime_ns for path in Path("clone").rglob("*")} == times
    assert sparring.train(resume="clone/B", settings={"updates": 3}).metrics["update"] == 3


def test_a_hard_link_that_was_written_over_is_refused(monkeypatch):
    monkeypatch.setattr("sparring.runs.inputs.LARGE", 0)
    sparring.train(TABLE, out="A")
    sparring.train(BRIEF | scoring(steered("A")), out="B")
    shutil.copyfile("A/checkpoints/000000/logits.json", "A/checkpoints/000002/logits.json")
    with pytest.raises(SparringError, match="is missing or was changed"):
        exploitability("B")


def test_a_changed_copy_is_refused_unless_the_original_is_whole():
    sparring.train(TABLE, out="A")
    before = exploitability(sparring.train(BRIEF | scoring(steered("A")), out="B").path)
    sparring.train(TABLE, out="other", seed=1)
    [copy] = Path("B/inputs").glob("*/logits.json")
    shutil.copy("other/checkpoints/000002/logits.json", copy)
    assert exploitability("B") == before
    sparring.train(TABLE, out="A", seed=1, force=True)
    for command in (lambda: exploitability("B"), lambda: sparring.train(resume="B")):
        with pytest.raises(SparringError, match=r"its copy .* is missing or was changed"):
            command()


def test_a_run_of_the_first_release_takes_its_copies_when_it_is_resumed():
    sparring.train(TABLE, out="A")
    first = exploitability(f"{sparring.train(BRIEF | scoring(steered('A')), out='B').path}@0")
    shutil.rmtree("B/inputs")
    for path in [Path("B/sparring-run.json"), *Path().glob("*/checkpoints/*/sparring.json")]:
        path.unlink()
    Path("A/sparring-run.json").unlink()
    sparring.train(resume="A", settings={"updates": 8, "evaluate.every": 1})
    sparring.train(resume="B", settings={"updates": 3})
    shutil.rmtree("A")
    assert exploitability("B@0") == first
    sparring.train(resume="B", settings={"updates": 4})


def test_an_adapter_and_its_export_outlive_their_base(tiny, monkeypatch):
    from transformers import AutoModelForCausalLM

    monkeypatch.setattr("sparring.runs.inputs.LARGE", 10_000)
    sparring.train(MODEL | {"policy": f"hf:{tiny()}(lora_rank=0, layers=1)"}, out="base")
    before = exploitability(sparring.train(MODEL | {"policy": "base(lora_rank=2)"}, out="top").path)
    sparring.export("top", out="exported")
    [copy] = Path("exported/inputs").glob("*/model.safetensors")
    assert copy.samefile("base/checkpoints/000002/model.safetensors")
    sparring.train(resume="base", settings={"updates": 3})
    assert not Path("base/checkpoints/000002").exists()
    assert exploitability("top") == before
    shutil.rmtree("top")
    AutoModelForCausalLM.from_pretrained("exported")
    assert exploitability(f"hf:{shutil.move('exported', 'moved')}") == pytest.approx(before)


def test_a_comparison_gives_all_seeds_the_same_inputs():
    sparring.train(TABLE, out="A")
    grid = {"vary": {"episodes": [8, 16]}, "settings": USES["frozen role"]}
    whole = sparring.compare(TABLE, seeds=2, out="whole", **grid)

    def stop(row, updates):
        if row["variant"] == "episodes=16":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sparring.compare(TABLE, seeds=1, out="stopped", progress=stop, **grid)
    shutil.rmtree("A")
    resumed = sparring.compare(resume=shutil.move("stopped", "moved"), seeds=2)
    assert [x.final for x in resumed.variants] == [x.final for x in whole.variants]


@pytest.fixture
def mine(monkeypatch):
    """A recipe with the user's own estimator, which imports a file beside it."""
    Path("mine.py").write_text(ESTIMATOR)
    Path("helper.py").write_text("SIGN = 1\n")
    monkeypatch.setattr("sys.path", [*sys.path])
    yield TABLE | {"learner": {"estimator": "mine.py:mine", "learning_rate": 0.5}}
    sys.modules.pop("helper", None)


@pytest.mark.parametrize("moved", ["project", "run"])
def test_a_run_finds_the_users_code_after_a_move(mine, tmp_path, moved, caplog):
    whole = run_contents(sparring.train(mine, out="whole", settings={"updates": 4}).path)
    sparring.train(mine, out="runs/n")
    os.chdir(tmp_path)
    run = Path("project").rename("renamed") / "runs/n" if moved == "project" else Path("project/runs/n").rename("n")
    assert run_contents(sparring.train(resume=run, settings={"updates": 4}).path) == whole
    assert run_contents(sparring.train(run / "config.toml", out="again").path) == whole
    assert "has changed" not in caplog.text


def test_a_file_that_has_moved_by_itself_can_be_named_anew(mine):
    sparring.train(mine, out="run")
    Path("code").mkdir()
    shutil.move("mine.py", "code")
    with pytest.raises(SparringError, match="There is no file"):
        sparring.train(resume="run")
    sparring.train(resume="run", settings={"learner.estimator.kind": "code/mine.py:mine"})
    assert sparring.train(resume="run", settings={"updates": 3}).metrics["update"] == 3


def test_shards_move_with_their_project(tmp_path):
    Path("logs").mkdir()
    sparring.play("kuhn", "random", episodes=8).steps.write("logs/part-0.parquet")
    Path("clone.toml").write_text(tomli_w.dumps(TABLE | {"learner": "clone", "data": "logs"}))
    os.chdir(tmp_path)
    first = sparring.train("project/clone.toml", out="project/run").history
    Path("project").rename("renamed")
    assert sparring.train("renamed/run/config.toml", out="again").history == first


def test_a_resume_records_where_the_code_changed(mine, caplog):
    sparring.train(mine, out="run")
    Path("mine.py").write_text(f"# A comment changes nothing.\n{ESTIMATOR}")
    sparring.train(resume="run", settings={"updates": 3})
    assert "has changed" not in caplog.text
    Path("helper.py").write_text("SIGN = -1\n")
    for updates in (4, 5):
        sparring.train(resume="run", settings={"updates": updates})
    assert caplog.text.count("mine.py has changed. The updates after 3") == 1
    changes = json.loads(Path("run/sparring-run.json").read_text())["code_changes"]
    assert changes == [{"after_update": 3, "files": [str(Path.cwd() / "mine.py")]}]


def test_a_comparison_never_pools_two_versions_of_the_code(mine):
    [run] = sparring.compare(mine, vary={"episodes": [8]}, seeds=1, out="compared").variants[0].runs
    Path("mine.py").write_text(ESTIMATOR.replace("SIGN *", "-SIGN *"))
    with pytest.raises(SparringError, match=r"mine\.py has changed since the variant episodes=8, seed 0 was trained"):
        sparring.compare(resume="compared", seeds=2)
    assert sparring.compare(resume="compared").seeds == [0]
    sparring.train(resume=run)
    with pytest.raises(SparringError, match="two versions of"):
        sparring.compare(resume="compared", seeds=2)


def test_code_that_no_run_has_learnt_with_may_be_mended(mine):
    Path("mine.py").write_text(ESTIMATOR.replace("SIGN *", "np.nan *"))
    with pytest.raises(SparringError, match="finite number"):
        sparring.compare(TABLE, vary={"learner.estimator": ["mars", "mine.py:mine"]}, seeds=1, out="compared")
    Path("mine.py").write_text(ESTIMATOR)
    assert len(sparring.compare(resume="compared").variants) == 2


@pytest.mark.parametrize("name", ["run(lr=0.1)", "run(lr=0.1", "a(x=1)/b[0] (y=2)", "lr=0.1@home"])
def test_a_run_is_read_under_any_name_that_it_was_given(name):
    trained = sparring.train(TABLE, out=name)
    for spelling in (name, f"./{name}/", f"{name}@2", f"{name}(role=learner)", f"{name}@2(role=learner)"):
        assert exploitability(spelling) == pytest.approx(trained.metrics["exploitability"])
    assert cli_here("exploit", "kuhn", name).returncode == 0
    sparring.train(TABLE, out="next", settings={"policy": name, "roles.player_1.policy": name})
    sparring.train(resume="next", settings={"updates": 3})


def test_a_run_in_place_of_the_policy_keeps_the_recipes_other_settings(tiny):
    policy = {"kind": "hf", "model": tiny(), "layers": 1, "lora_rank": 2}
    sparring.train(MODEL | {"policy": policy, "updates": 0}, out="first")
    recipe = MODEL | {"policy": {"kind": "hf", "model": "a/b", "revision": "x", "lora_rank": 4, "temperature": 0.5}}
    for name, temperature in [("first", 0.5), ("first(temperature=0.7)", 0.7)]:
        run = sparring.train(recipe, out="next", settings={"policy": name, "updates": 0}, force=True).path
        resolved = Run(run).config()["policy"]
        assert (resolved["temperature"], resolved["lora_rank"]) == (temperature, 2)
    sparring.train(TABLE, out="tabular")
    sparring.train(recipe, out="unlike", settings={"policy": "tabular"})
