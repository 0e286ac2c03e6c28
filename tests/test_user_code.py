"""The exits, prints, working directory and secrets of a user's code."""

import asyncio
import json
import os
import sys
from pathlib import Path

import pytest

import sparring
from sparring import Outage, SparringError, Task
from sparring.core.redaction import redact
from tests.helpers import Script, cli, cli_here

KEY = "sk-live/0123456789+abcdef"


def task_in(folder, code):
    (folder / "own.py").write_text(f"import os, subprocess, sys\n{code}")
    (folder / "rows.jsonl").write_text('{"prompt": "Go."}')
    (folder / "task.toml").write_text('data = "rows.jsonl"\nreward = "own.py:reward"')


@pytest.mark.parametrize(
    ("code", "arguments"),
    [
        ("def reward(): sys.exit(0)", "play task.toml random"),
        ("async def reward(): sys.exit()", "play task.toml random"),
        ("sys.exit(0)", "play task.toml random"),
        ("def move(view): sys.exit(0)", "play kuhn own.py:move"),
        ("def move(view): sys.exit(0)\nmove.pure = True", "exploit kuhn own.py:move"),
        ("class Game: agents, start = ['a'], lambda self, seed: sys.exit(0)", "play own.py:Game random"),
        ("def estimate(steps): sys.exit(0)", "credit steps.jsonl --method own.py:estimate"),
    ],
)
def test_an_exit_is_an_error_that_names_its_line(tmp_path, code, arguments):
    task_in(tmp_path, code)
    (tmp_path / "steps.jsonl").write_text('{"episode": 0, "reward": 1}\n{"episode": 1, "reward": 0}')
    done = cli_here(*arguments.split(), cwd=tmp_path)
    assert done.returncode == 2
    assert "SystemExit" in done.stderr
    assert "own.py, line 2" in done.stderr


def test_an_exit_does_not_end_the_callers_program():
    with pytest.raises(SparringError, match=r"SystemExit: 0 \(test_user_code.py, line"):
        sparring.play("kuhn", lambda view: sys.exit(0), timeout=0)


def test_json_is_all_that_reaches_stdout(tmp_path):
    task_in(
        tmp_path,
        "import atexit, ctypes\n"
        "print('on import')\n"
        "atexit.register(print, 'on exit')\n"
        "def reward():\n"
        "    print('from Python')\n"
        "    print('past the redirection', file=sys.__stdout__)\n"
        "    ctypes.CDLL(None).puts(b'from C')\n"
        "    subprocess.run(['echo', 'from a child'])\n"
        "    return 1\n",
    )
    done = cli("play", "task.toml", "random", "--episodes=1", "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["episodes"] == 1
    said = ["on import", "on exit", "from Python", "past the redirection", "from C", "from a child"]
    assert sorted(done.stderr.splitlines()) == sorted(said)


@pytest.mark.parametrize("command", ["exploit kuhn own.py:move", "eval task.toml own.py:move"])
def test_other_commands_keep_their_json_clean_too(tmp_path, command):
    task_in(tmp_path, "print('hello')\nreward = lambda: 1\ndef move(view): return 'bet'\nmove.pure = True")
    done = cli_here(*command.split(), "--json", cwd=tmp_path)
    assert json.loads(done.stdout)
    assert "hello" in done.stderr


def test_results_are_shown_although_the_users_code_took_stdout(tmp_path):
    task_in(tmp_path, "import io\ndef reward():\n    sys.stdout = io.StringIO()\n    return 0.25")
    shown = cli_here("play", "task.toml", "random", "--episodes=1", cwd=tmp_path).stdout
    assert "0.25" in shown
    assert "1 finished" in shown


def test_a_reward_that_always_raises_is_reported_although_every_action_is_invalid():
    with pytest.raises(SparringError, match="SystemExit"):
        sparring.play(Task(["Go."], lambda: sys.exit(0)), lambda view: None, episodes=1)


def test_the_users_code_keeps_its_working_directory_and_we_keep_ours(tmp_path, monkeypatch):
    (sandbox := tmp_path / "sandbox").mkdir()
    monkeypatch.chdir(tmp_path)
    seen = []

    def enter():
        os.chdir("sandbox")

    def move(view):
        seen.append(Path.cwd())
        return "enter()" if len(seen) == 1 else "done"

    played = sparring.play(Task(["Go."], lambda: Path.cwd() == sandbox, [enter]), move, episodes=1, out="steps.jsonl")
    assert (list(played.results["return"]), seen, Path.cwd()) == ([1], [tmp_path, sandbox], tmp_path)
    assert (tmp_path / "steps.jsonl").exists()


def test_a_change_of_directory_on_import_moves_no_input(tmp_path):
    (tmp_path / "sandbox").mkdir()
    (tmp_path / "sandbox" / "score").write_text("3")
    (tmp_path / "other.py").write_text("def move(view): return 'hi'")
    task_in(
        tmp_path, "os.chdir('sandbox')\nimport pathlib\ndef reward(): return int(pathlib.Path('score').read_text())"
    )
    done = cli_here("play", "task.toml", "other.py:move", "--episodes=1", "--json", cwd=tmp_path)
    assert list(json.loads(done.stdout)["returns"].values()) == [3], done.stderr


@pytest.mark.parametrize(
    ("name", "value", "text", "shown"),
    [
        ("SEARCH_API_KEY", KEY, "?key=sk-live%2F0123456789%2Babcdef&q=1", "?key=[SEARCH_API_KEY]&q=1"),
        ("hf_token", KEY, f"Bearer {KEY}", "Bearer [hf_token]"),
        ("PGPASSWORD", "a\\b'c\"9", repr("a\\b'c\"9"), "'[PGPASSWORD]'"),
        ("DATABASE_URL", "postgres://me:p%40ss1@db/x", "me:p%40ss1@db p@ss1", "me:[DATABASE_URL]@db [DATABASE_URL]"),
        ("MAX_TOKENS", "16384", "16384", "16384"),
        ("TOKENIZERS_PARALLELISM", "not-at-all", "not-at-all", "not-at-all"),
        ("SSH_AUTH_SOCK", sys.executable, sys.executable, sys.executable),
        ("OPENAI_API_KEY", "anything", "Ask anything.", "Ask anything."),
    ],
)
def test_what_is_masked(monkeypatch, name, value, text, shown):
    monkeypatch.setenv(name, value)
    assert redact(text) == shown


def test_no_secret_reaches_the_model_the_steps_or_the_log(monkeypatch, caplog):
    monkeypatch.setenv("SHOP_TOKEN", KEY)

    def fetch(how: str):
        if how == "result":
            return {"key": KEY}
        raise (Outage if how == "outage" else ValueError)(f"401 for {KEY}")

    def reward(reply):
        return {}[KEY] if reply == "crash" else 0

    moves = ['fetch("result")', 'fetch("error")', 'fetch("outage")', "crash", "done", "done"]
    played = sparring.play(Task(["Go."], reward, [fetch], max_result=32), script := Script(*moves), episodes=4)
    told = [request.view.observation for request in script.requests[4:]]
    assert told == ['{"key": "[SHOP_TOKEN]"}', "ValueError: 401 for [SHOP_TOKEN]"]
    assert caplog.text.count("[SHOP_TOKEN]") == 2
    assert KEY[:9] not in str(played.steps.rows()) + str(played.results.rows()) + caplog.text


def test_a_traceback_shows_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", KEY)
    task_in(tmp_path, "def move(view): raise ValueError(os.environ['SHOP_TOKEN'])")
    done = cli_here("play", "kuhn", "own.py:move", cwd=tmp_path)
    assert done.returncode == 1
    assert done.stderr.endswith("ValueError: [SHOP_TOKEN]\n")
    assert 'own.py", line 2' in done.stderr


def test_an_exit_that_no_handler_sees_is_no_success(tmp_path):
    task_in(tmp_path, "def reward(): os._exit(0)")
    done = cli("play", "task.toml", "random", cwd=tmp_path)
    assert done.returncode == 2
    assert "os._exit(0) (own.py, line 2)" in done.stderr


def test_a_cancelled_loop_of_the_users_own_costs_one_episode():
    async def cancelled():
        raise asyncio.CancelledError

    task = Task(["Hello"], lambda reply: asyncio.run(cancelled()) if reply == "bad" else reply == "Hi")
    results = sparring.play(task, Script("Hi", "bad"), episodes=2).results
    assert results["return"].tolist() == [1, 0]
    assert "test_user_code.py, line" in results["reason"][1]


@pytest.mark.parametrize("metric", [lambda reply: 4 / len(reply.split()[1:]), lambda reply: {"a b": 4}.get(reply)])
def test_a_metric_that_breaks_leaves_the_score_alone(metric, caplog):
    task = Task(["Hello"], lambda: 1, metrics={"ratio": metric})
    results = sparring.play(task, Script("a b", "a", "a"), episodes=3).results
    assert (results["return"].tolist(), results.metrics()) == ([1, 1, 1], {"ratio": 4})
    assert caplog.text.count("test_user_code.py, line") == 1
