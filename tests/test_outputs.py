"""An output file is resolved and tried first, and never takes the place of an input."""

import os
import stat
from pathlib import Path

import pytest

import sparring
from sparring import SparringError
from tests.helpers import cli_here

LOG = '{"episode": 0, "group": 0, "reward": 1}\n{"episode": 1, "group": 0, "reward": 0}\n'
TASK = 'kind = "task"\ndata = "rows.jsonl"\nreward = "rewards.py:{}"\n'
REWARDS = """
import os

def plain(reply):
    return 1.0

def wandering(reply):
    if os.path.isdir("sandbox"):
        os.chdir("sandbox")
    return 1.0

def reading(reply):
    try:
        return float(len(open("answers.csv").read()))
    except Exception:
        return 0.0
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("log.jsonl").write_text(LOG)
    Path("rows.jsonl").write_text('{"prompt": "Say a word."}\n')
    Path("answers.csv").write_text("answer\nword\n")
    Path("rewards.py").write_text(REWARDS)
    for reward in ("plain", "wandering", "reading"):
        Path(f"{reward}.toml").write_text(TASK.format(reward))


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.mark.parametrize(
    "command",
    [
        "credit log.jsonl --method grpo -o log.jsonl",
        "credit log.jsonl --method grpo -o symlink.jsonl",
        "credit log.jsonl --method grpo -o hardlink.jsonl",
        "credit steps.parquet --method grpo -o steps.parquet",
        "play plain.toml random --episodes 1 -o rows.jsonl",
        "eval plain.toml random --split train -o rows.jsonl",
        "play reading.toml random --episodes 1 -o answers.csv",
    ],
)
def test_force_does_not_replace_an_input(command):
    Path("symlink.jsonl").symlink_to("log.jsonl")
    os.link("log.jsonl", "hardlink.jsonl")
    sparring.Steps.read("log.jsonl").write("steps.parquet")
    before = files()
    done = cli_here(*command.split(), "--force")
    assert (done.returncode, files()) == (2, before)
    assert f"{command.split()[-1]} is an input of this command" in done.stderr


def test_a_replaced_file_can_be_read_afterwards():
    sparring.credit("log.jsonl", "grpo", out="out.jsonl")
    sparring.credit("log.jsonl", "rloo", out="out.jsonl", force=True)
    assert sparring.Steps.read("out.jsonl")["advantage"].tolist() == [1, -1]


def test_a_replaced_file_keeps_its_mode_and_its_symlink():
    Path("real.csv").write_text("old")
    Path("real.csv").chmod(0o600)
    Path("link.csv").symlink_to("real.csv")
    sparring.credit("log.jsonl", "rloo", out="link.csv", force=True)
    assert Path("link.csv").is_symlink()
    assert stat.S_IMODE(Path("real.csv").stat().st_mode) == 0o600
    assert sparring.Steps.read("real.csv")["advantage"].tolist() == [1, -1]


@pytest.mark.parametrize("command", [sparring.play, sparring.eval])
def test_a_change_of_directory_does_not_move_the_output(command, tmp_path):
    Path("sandbox").mkdir()
    Path("sandbox/steps.jsonl").write_text("precious")
    command("wandering.toml", "random", out="steps.jsonl", force=True)
    assert (tmp_path / "sandbox/steps.jsonl").read_text() == "precious"
    assert set(sparring.Steps.read(tmp_path / "steps.jsonl")["reward"]) == {1}


@pytest.mark.parametrize("command", [sparring.play, sparring.eval])
@pytest.mark.parametrize("out", ["log.jsonl/steps.jsonl", f"{'long' * 100}.jsonl"], ids=["in a file", "long name"])
def test_an_output_is_tried_before_anything_is_played(command, out):
    asked = []
    with pytest.raises(SparringError, match="Cannot write"):
        command("kuhn", lambda view: asked.append(view) or view.actions[0], out=out)
    assert asked == []


def test_a_command_that_fails_leaves_no_folder():
    with pytest.raises(SparringError, match="Unknown game"):
        sparring.play("no-such-game", "random", out="new/folder/steps.jsonl")
    assert not Path("new").exists()


def test_a_users_own_page_in_a_run_is_not_brought_up_to_date():
    page = sparring.train("kuhn-table", out="run", settings={"updates": 1, "episodes": 16}).path / "report.html"
    page.write_text("<h1>My notes</h1>")
    with pytest.raises(SparringError, match="already exists"):
        sparring.report("run")
    sparring.train(resume="run", settings={"updates": 2})
    assert page.read_text() == "<h1>My notes</h1>"
