"""Folders of release 0.1.0 have no copies and no hashes, and name what they stand on by its path."""

import shutil
from pathlib import Path

import pytest

import sparring
from sparring import SparringError
from sparring.runs import Run
from tests.helpers import ROOT
from tests.runs import test_inputs
from tests.runs.test_inputs import exploitability, project, scoring, steered  # noqa: F401

# That release played every game with the runner.
BRIEF, MODEL, TABLE = (x | {"graph": False} for x in (test_inputs.BRIEF, test_inputs.MODEL, test_inputs.TABLE))
OPPONENTS = {"evaluate": {"every": 1, "episodes": 40, "opponents": ["A", "table:A/checkpoints/000002/table.json"]}}
DEPENDENTS = {"steered": BRIEF | scoring(steered("A")), "judged": TABLE | OPPONENTS}


def as_first_release():
    for folder in [*Path().rglob("inputs")]:
        shutil.rmtree(folder)
    for path in [*Path().rglob("sparring*.json")]:
        path.unlink()


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", DEPENDENTS)
@pytest.mark.parametrize("change", ["replaced", "resumed"])
def test_a_run_is_untouched_by_what_becomes_of_another(name, change):
    sparring.train(TABLE, out="A")
    whole = sparring.train(DEPENDENTS[name] | {"updates": 4}, out="whole").history
    before = exploitability(sparring.train(DEPENDENTS[name], out="B").path)
    as_first_release()
    for seed in (5, 6):
        if change == "replaced":
            sparring.train(TABLE, out="A", seed=seed, force=True)
        else:
            sparring.train(resume="A", settings={"updates": seed})
    assert exploitability("B") == before
    sparring.train(resume="B")
    shutil.rmtree("A")
    assert sparring.train(resume="B", settings={"updates": 4}).history == whole


@pytest.mark.parametrize("name", DEPENDENTS)
def test_a_run_whose_input_was_deleted_and_trained_again_is_refused(name):
    sparring.train(TABLE, out="A")
    sparring.train(DEPENDENTS[name], out="B")
    as_first_release()
    shutil.rmtree("A")
    sparring.train(TABLE, out="A", seed=5)
    before = contents("B")
    with pytest.raises(SparringError, match="which has been replaced since"):
        sparring.train(resume="B", settings={"updates": 4})
    assert contents("B") == before


def test_a_comparison_gives_further_seeds_the_old_input():
    sparring.train(TABLE, out="A")
    recipe, vary = TABLE | {"roles": {"player_1": {"policy": "A"}}}, {"episodes": [16]}
    sparring.compare(recipe, vary=vary, seeds=3, out="whole")
    [expected] = Path("whole").glob("runs/*/seed-2/metrics.jsonl")
    sparring.compare(recipe, vary=vary, seeds=1, out="C")
    [first] = Path("C").glob("runs/*/seed-0")
    sparring.report(sparring.train(recipe, out=first, force=True).path)  # it names A, and has ended
    as_first_release()
    manifest = Path("C/comparison.json")
    manifest.write_text(manifest.read_text().replace('"inputs"', '"unknown"'))
    sparring.train(TABLE, out="A", seed=5, force=True)
    sparring.compare(resume="C", seeds=2)
    shutil.rmtree("A")
    sparring.compare(resume="C", seeds=3)
    assert Path("C", *expected.parts[1:]).read_text() == expected.read_text()


@pytest.mark.parametrize(
    ("learner", "rate"), [({"estimator": "grpo"}, 1e-4), ({"learning_rate": 0.3}, 0.3), ("clone", 1e-3)]
)
def test_a_variant_that_had_not_begun_gets_the_defaults_of_the_others(learner, rate):
    recipe = {"game": "kuhn", "policy": "trainable-table", "learner": learner, "updates": 1}
    recipe |= {"data": {"policy": "random", "episodes": 4}} if learner == "clone" else {}
    sparring.compare(recipe, vary={"episodes": [8, 16]}, seeds=1, out="C")
    shutil.rmtree("C/runs/2-episodes-16")
    as_first_release()
    _, second = sparring.compare(resume="C", seeds=2).variants
    for config in (Run(path).config() for path in second.runs):
        assert config["learner"]["learning_rate"]["start"] == rate
        assert (config["group_size"], config["evaluate"]["hold_out"]) == (1, 0)  # which a new grpo run refuses


def test_a_finished_comparison_takes_more_seeds_after_its_project_has_moved(monkeypatch, tmp_path_factory):
    shutil.copy(ROOT / "examples/nim.py", "nim.py")
    sparring.compare(TABLE | {"game": "nim.py:Nim"}, vary={"episodes": [16]}, seeds=1, out="C")
    [first] = Path("C").glob("runs/*/seed-0")
    sparring.report(sparring.train(resume=first).path)  # it has ended
    as_first_release()
    manifest = Path("C/comparison.json")
    manifest.write_text(manifest.read_text().replace('"sources"', '"unknown"'))
    moved = tmp_path_factory.mktemp("moved")
    for name in ("nim.py", "C"):
        shutil.move(name, moved)
    monkeypatch.chdir(moved)
    assert sparring.compare(resume="C", seeds=2).seeds == [0, 1]


def test_a_moved_project_resumes_through_a_link(tmp_path, monkeypatch):
    Path("mine.py").write_text("def bold(view):\n    return view.actions[-1]\n")
    sparring.train(TABLE, out="A")
    sparring.train(TABLE | {"pool": {"every": 1, "fixed": ["A", "mine.py:bold"]}}, out="B")
    as_first_release()
    monkeypatch.chdir((tmp_path / "project").rename(tmp_path / "moved"))
    with pytest.raises(SparringError, match="link its old path to the new one"):
        sparring.train(resume="B")
    (tmp_path / "project").symlink_to("moved")
    sparring.train(resume="B")
    (tmp_path / "project").unlink()
    assert sparring.train(resume="B", settings={"updates": 3}).metrics["update"] == 3


@pytest.mark.slow
def test_adapters_keep_their_bases_and_their_places_in_an_arena(tiny):
    full = MODEL | {"policy": f"hf:{tiny()}(lora_rank=0, layers=1)", "updates": 1}
    sparring.train(full, out="base")
    sparring.export("base", out="whole")
    for name, base in [("on-run", "base"), ("on-export", "hf:whole")]:
        sparring.train(full | {"policy": f"{base}(lora_rank=2)"}, out=name)
    before = [*map(exploitability, ["on-run", "on-export"])]
    as_first_release()
    sparring.arena("kuhn", "on-run", "random", budget=4, out="arena")
    sparring.train(resume="on-run")
    assert sparring.arena(resume="arena", budget=8).games == 8
    sparring.train(full, out="base", seed=5, force=True)
    sparring.export("base", out="whole", force=True)
    assert [*map(exploitability, ["on-run", "on-export"])] == before
    shutil.rmtree("whole/release-0.1.0")
    with pytest.raises(SparringError, match="which has been replaced since"):
        exploitability("on-export")
