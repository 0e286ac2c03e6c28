"""We delete only what we wrote, only when nothing needs it, and only once its replacement stands."""

import os
import shutil
from pathlib import Path

import pytest

import sparring
from sparring import SparringError
from sparring.runs import Run
from tests.helpers import run_contents

TABLE = {"game": "kuhn", "policy": "trainable-table", "updates": 4, "episodes": 8, "checkpoint_every": 2}
TABLE |= {"learner": {"learning_rate": 0.5}, "evaluate": {"every": 2}}
BROKEN = "def broken(steps):\n    return {}\n"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return sparring.train(TABLE, out=tmp_path_factory.mktemp("trained")).path


@pytest.fixture(autouse=True)
def run_a(trained, tmp_path, monkeypatch):
    shutil.copytree(trained, tmp_path / "A")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sparring.learn.api.write_report", lambda *_: None)


def files(folder="A"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def put(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    return {Path(name): b"mine" for name in names}


@pytest.mark.parametrize("how", ["gone", "unmounted"])
def test_a_resume_without_checkpoints_changes_nothing(how):
    shutil.rmtree("A/checkpoints")
    if how == "unmounted":
        Path("A/checkpoints").symlink_to("../disk/checkpoints")
    before = files()
    with pytest.raises(SparringError, match="no checkpoint is to be found"):
        sparring.train(resume="A", settings={"updates": 6})
    assert files() == before


def test_a_resume_from_an_early_checkpoint_keeps_the_later_history():
    before = files()
    for update in (2, 4):
        shutil.rmtree(f"A/checkpoints/{update:06}")
    sparring.train(resume="A", settings={"updates": 1})
    for name in ("metrics.jsonl", "steps/000001.parquet", "steps/000004.parquet"):
        assert Path("A/history-to-000004", Path(name).name).read_bytes() == before[Path("A", name)]


def test_checkpoints_may_be_on_another_disk(trained):
    Path("A/checkpoints").symlink_to(Path(shutil.move("A/checkpoints", "disk")).resolve())
    sparring.train(TABLE, out="B", seed=1)
    sparring.train(TABLE, out="A", force=True, settings={"updates": 2, "roles.player_1.policy": "B"})
    shutil.rmtree("B")
    sparring.train(resume="A", settings={"updates": 3})
    assert Path("A/checkpoints").is_symlink()
    assert Path("disk/000003").is_dir()
    assert not Path("disk/000004").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"policy": "A"},
        {"roles.player_1.policy": "A@0"},
        {"evaluate.opponents": ["table:A/checkpoints/000004/table.json"]},
        {"learner": "clone", "data": "A/steps/000004.parquet"},
        {"learner": "clone", "data": "A/steps"},
    ],
    ids=str,
)
def test_force_never_deletes_an_input(settings):
    before = files()
    with pytest.raises(SparringError, match="which --force would delete"):
        sparring.train(TABLE, out="A", settings=settings, force=True)
    assert files() == before


def test_a_run_can_be_repeated_in_place_from_its_own_config(trained):
    assert run_contents(sparring.train("A/config.toml", out="A", force=True).path) == run_contents(trained)


def test_the_old_work_stands_until_the_first_update_has_worked():
    Path("mine.py").write_text(BROKEN)
    sparring.compare(TABLE, vary={"updates": [1]}, seeds=1, out="C")
    before, broken = files() | files("C"), {"learner.estimator": "mine.py:broken"}
    with pytest.raises(SparringError, match=r"must return a dict.*The run in .*A is as it was"):
        sparring.train(TABLE, out="A", settings=broken, force=True)
    with pytest.raises(SparringError, match=r"must return a dict.*The comparison in .*C is as it was"):
        sparring.compare(TABLE, vary={"updates": [1]}, settings=broken, out="C", force=True)
    assert files() | files("C") == before


def test_a_kill_during_a_replacement_leaves_the_old_run_or_the_new(trained, monkeypatch):
    """A copy of the folder at each rename and deletion is what a kill at that moment would leave."""
    recipe, copies = TABLE | {"updates": 2, "seed": 1, "pool": {"every": 1}}, []
    mine = put("A/checkpoints/000000/notes.txt", "A/checkpoints/000002/notes.txt")

    def after_a_copy(call):
        def wrapped(*arguments, **options):
            copies.append(shutil.copytree("A", str(len(copies))))
            return call(*arguments, **options)

        return wrapped

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        sparring.train(recipe, out="A", force=True)
    expected, seeds = {0: run_contents(trained), 1: run_contents(sparring.train(recipe, out="new").path)}, []
    for copy in copies[::5]:
        seeds.append(Run(copy).config()["seed"])
        sparring.train(resume=copy)
        shutil.rmtree(f"{copy}/checkpoints/000002.damaged", ignore_errors=True)  # half of it was among the user's files
        assert run_contents(copy) == expected[seeds[-1]]
        assert all(Path(copy, *path.parts[1:]).exists() for path in mine)
    assert seeds == sorted(seeds)
    assert set(seeds) == {0, 1}


def test_a_copied_config_makes_no_run():
    mine = put("exp/checkpoints/my_model.pt", "exp/data.parquet", "exp/wandb/other")
    mine[Path(shutil.copy("A/config.toml", "exp"))] = Path("A/config.toml").read_bytes()
    with pytest.raises(SparringError, match="not empty, and holds no run"):
        sparring.train("exp/config.toml", out="exp", force=True)
    with pytest.raises(SparringError, match="holds only a recipe"):
        sparring.train(resume="exp")
    assert files("exp") == mine


@pytest.mark.parametrize("listed", [True, False], ids=["", "first release"])
def test_a_users_files_are_neither_read_nor_deleted(listed):
    for path in [] if listed else [Path("A/sparring-run.json"), *Path("A").glob("checkpoints/*/sparring.json")]:
        path.unlink()
    for name in ("000004.bak", "000099", "4"):
        shutil.copytree("A/checkpoints/000004", f"A/checkpoints/{name}")
    put("A/checkpoints/000004.zip", "A/steps/000004.html", "A/steps/000009.csv", "A/checkpoints/000002/notes.txt")
    put("A/data.parquet", "A/reward.json", "A/wandb/other", "A/tensorboard/events.out.tfevents.1", "A/inputs/a/b")
    put("A/.download.partial")
    theirs = ("000004.bak", "000099", "4")
    mine = {path: x for path, x in files().items() if x == b"mine" or path.parent.name in theirs}
    if listed:
        sparring.train(resume="A", settings={"updates": 8, "keep_checkpoints": 1, "keep_steps": 1})
        assert Run("A").checkpoint().update == 8
    sparring.train(TABLE, out="A", settings={"updates": 1}, force=True)
    assert [checkpoint.update for checkpoint in Run("A").checkpoints()] == [0, 1]
    assert {path: x for path, x in files().items() if path in mine} == mine
    assert [path.name for path in Path("A/checkpoints/000002").iterdir()] == ["notes.txt"]
    with pytest.raises(SparringError, match=r"data\.parquet is in the way"):
        sparring.train(TABLE, out="A", settings={"learner": "clone", "data.policy": "random"}, force=True)


def test_force_leaves_a_users_runs_in_a_comparison():
    grid = {"vary": {"updates": [1]}, "out": "C", "force": True}
    sparring.compare(TABLE, seeds=1, **grid)
    for place in ("mine", "1-updates-1/seed-1"):
        shutil.copytree("A", f"C/runs/{place}")
    mine = files("C/runs/mine") | files("C/runs/1-updates-1/seed-1")
    mine |= put("C/runs/notes.txt", "C/runs/1-updates-1/seed-0/notes.txt")
    sparring.compare(TABLE, seeds=1, **grid)
    for command in ({"recipe": TABLE, **grid}, {"resume": "C"}):
        with pytest.raises(SparringError, match="not this comparison's"):
            sparring.compare(seeds=2, **command)
    assert mine.items() <= files("C").items()


DAMAGE = {
    "an empty manifest": ("checkpoint.json", lambda content: b""),
    "a bare manifest": ("checkpoint.json", lambda content: b'{"version": 1}'),
    "weights cut short": ("logits.json", lambda content: content[:40]),
    "a flipped bit": ("learner.safetensors", lambda content: content[:-1] + bytes([content[-1] ^ 1])),
    "an empty list": ("sparring.json", lambda content: b""),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_the_newest_whole_checkpoint_is_used(trained, caplog, damage):
    name, change = DAMAGE[damage]
    (path := Path("A/checkpoints/000004", name)).write_bytes(change(path.read_bytes()))
    rows = Run("A").metrics()
    assert sparring.exploit("kuhn", "A@0").exploitability == pytest.approx(rows[0]["exploitability"])
    assert not caplog.text
    assert sparring.exploit("kuhn", "A").exploitability == pytest.approx(rows[2]["exploitability"])
    assert f"000004/{name}" in caplog.text
    assert "Using the checkpoint of update 2" in caplog.text
    with pytest.raises(SparringError, match="name another checkpoint"):
        sparring.load_policy("A@4")
    sparring.train(resume="A")
    shutil.rmtree("A/checkpoints/000004.damaged")
    assert run_contents("A") == run_contents(trained)


def test_a_run_stays_where_it_was_put_when_the_users_code_changes_directory(tmp_path):
    Path("sandbox").mkdir()
    sparring.train(TABLE, out="B", progress=lambda row, updates: os.chdir(tmp_path / "sandbox"))
    assert Run(tmp_path / "B").finished(4)
    assert not any((tmp_path / "sandbox").iterdir())
