"""What `train` shows while it runs, and at its end."""

import json
import re

import pytest

import sparring
from sparring.cli.status import TrainingStatus
from sparring.runs import Run
from tests.helpers import cli_here

LEFT = r"\d+:\d\d:\d\d left"
MAZE = ["maze-table", "--out=run", "--set=updates=2", "--set=episodes=16"]


def test_the_time_left_follows_the_pace_of_the_updates():
    status = TrainingStatus()
    assert status.after({"update": 0, "score": 0.5, "seconds": 900}, left=10, now=1000) == "score 0.5000"
    first = status.after({"update": 1, "return": 0.25, "loss": 3, "seconds": 60}, left=9, now=1060)
    assert first == "reward 0.2500  last score 0.5000  0:09:00 left"
    second = status.after({"update": 2, "return": 1, "score": 0.75, "seconds": 900}, left=8, now=1960)
    assert second == "reward 1.0000  score 0.7500  1:04:00 left"


def test_the_first_update_after_a_resume_gives_the_time_left():
    text = TrainingStatus().after({"update": 501, "return": 0.5, "seconds": 2}, left=99, now=7000)
    assert text == "reward 0.5000  0:03:18 left"


def test_the_loss_is_shown_until_there_is_a_reward_which_stays_while_no_episode_ends():
    status = TrainingStatus()
    rows = [{"a/loss": 1, "b/loss": 2, "a/value_loss": 9, "game/loss": 9}, {"return": 4, "loss": 1}, {"loss": 1}]
    texts = [status.after(row | {"update": 1, "seconds": 0}, left=0, now=0).split("  ")[0] for row in rows]
    assert texts == ["loss 1.5000", "reward 4.0000", "reward 4.0000"]


def test_each_run_of_a_comparison_shows_its_own_figures():
    status = TrainingStatus()
    status.after({"update": 0, "variant": "a", "seed": 0, "score": 1}, left=2, now=0)
    row = {"update": 1, "variant": "b", "seed": 0, "return": 2, "seconds": 1}
    assert status.after(row, left=1, now=1) == "b, seed 0  reward 2.0000  0:00:01 left"


def test_a_log_has_the_reward_and_the_time_left_from_the_first_update_on_and_after_a_resume(tmp_path):
    log = cli_here("train", *MAZE, cwd=tmp_path).stderr
    log += cli_here("train", "--resume=run", "--set=updates=4", cwd=tmp_path).stderr
    rows = Run(tmp_path / "run").metrics()
    shown = re.findall(rf"^update (\d)/\d  reward (\S+) .*{LEFT}$", log, re.MULTILINE)
    assert shown == [(str(row["update"]), f"{row['return/player_0']:.4f}") for row in rows[1:]]
    assert not any("seconds" in row for row in rows)


def test_a_terminal_of_80_columns_has_them_too(tmp_path, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    drawn = cli_here("train", "kuhn-table", *MAZE[1:], cwd=tmp_path).stderr
    assert re.search(rf"━.*reward 0.0000  exploitability 0\.\d{{4}}  {LEFT}", drawn)


def test_the_reward_is_that_of_the_trained_agents_alone(tmp_path):
    settings = {"roles.player_1.policy": "random", "updates": 1, "episodes": 16}
    row = sparring.train("kuhn-table", out=tmp_path, settings=settings).metrics
    assert row["return"] == row["return/player_0"] == -row["return/player_1"] != 0


def test_sft_without_evaluation_shows_its_loss(tiny, tmp_path):
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Yes"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages}) + "\n")
    (tmp_path / "sft.toml").write_text(
        f'policy = "hf:{tiny()}"\nlearner = "clone"\ndata.path = "chats.jsonl"\nupdates = 2'
    )
    done = cli_here("train", "sft.toml", "--out=run", cwd=tmp_path)
    losses = [f"{row['loss']:.4f}" for row in Run(tmp_path / "run").metrics()[1:]]
    assert re.findall(rf"loss (\S+)  {LEFT}", done.stderr) == losses
    table = [line.split() for line in done.stdout.splitlines()[:2]]
    assert table == [["update", "1", "update", "2"], ["loss", *losses]]
    assert "<figcaption>Loss</figcaption>" in (tmp_path / "run/report.html").read_text("utf-8")


@pytest.mark.parametrize("every", [0, 1])
def test_a_run_of_no_updates_prints_a_table_only_if_it_has_a_figure(tmp_path, every):
    done = cli_here("train", *MAZE, "--set=updates=0", f"--set=evaluate.every={every}", cwd=tmp_path)
    assert done.returncode == 0
    assert ("update 0" in done.stdout) == bool(every)
