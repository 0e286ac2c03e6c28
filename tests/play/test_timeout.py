"""A hang in a user's code ends within the time limit, wherever it is, and their own signals stay theirs."""

import asyncio
import itertools
import os
import re
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar

import pytest

import sparring
from sparring import Outage, SparringError, Task
from sparring.games.classic.solo import AGENT
from sparring.play.config import episode_specs
from sparring.play.vector import play_vectorised
from tests.helpers import Script, cli

ROWS = [{"prompt": "Go."}]
LIMIT = 0.5
ENDLESS = "with recursive n(i) as (select 1 union all select i + 1 from n) select count(*) from n"


def done(reply):
    return float(reply == "done")


def play(tool, timeout=LIMIT, **settings):
    """Two episodes, of which the first calls the tool."""
    task = Task(ROWS, done, [tool], **settings)
    return sparring.play(task, Script(f"{tool.__name__}()", "done", "done"), episodes=2, timeout=timeout)


def assert_only_the_first_is_stuck(played, tool, line=r"\d+"):
    assert [(row["outcome"], row["return"]) for row in played.results.rows()] == [("forfeit", 0), ("finished", 1)]
    cause = rf"{tool.__name__} did not answer within {LIMIT} s .* test_timeout.py, line {line}\b"
    assert re.match(cause, played.steps["error"][0])


def spin():
    while True:
        pass


def sleep():
    time.sleep(1000)


def regex():
    re.match(r"(a+)+$", "a" * 99 + "!")


def power(exponent=10**9):
    return 10**exponent


def query():
    sqlite3.connect(":memory:").execute(ENDLESS).fetchall()


async def wait():
    await asyncio.sleep(1000)


def stubborn():
    while True:
        try:  # noqa: SIM105
            time.sleep(1000)
        except:  # noqa: E722
            pass


@pytest.mark.parametrize("tool", [sleep, regex, power, query, wait])
def test_a_hang_costs_its_episode_and_names_the_tool_and_its_line(tool):
    assert_only_the_first_is_stuck(play(tool), tool, tool.__code__.co_firstlineno + 1)


def test_a_bare_except_does_not_keep_a_call_going():
    assert_only_the_first_is_stuck(play(stubborn), stubborn)


@pytest.mark.parametrize("tool", [spin, query])
def test_no_thread_goes_on_working_after_a_hang_in_a_concurrent_task(tool):
    before = set(threading.enumerate())
    assert_only_the_first_is_stuck(play(tool, concurrency=2), tool)
    for thread in set(threading.enumerate()) - before:
        if thread.name == "sparring-game":
            thread.join(10)
            assert not thread.is_alive()


def test_an_episode_keeps_its_thread_after_another_on_that_thread_was_broken_off():
    class Store:
        def __init__(self):
            self.db = sqlite3.connect(":memory:")

        def spin(self):
            spin()

    task = Task(ROWS, lambda state, reply: state.db.execute("select ?", [len(reply)]).fetchone()[0], Store)
    with ThreadPoolExecutor() as other:
        playing = other.submit(sparring.play, task, Script("spin()", "done"), episodes=2, timeout=LIMIT)
    assert list(playing.result().results["return"]) == [0, 4]


@pytest.mark.parametrize("block", [spin, sleep])
def test_an_async_tool_that_blocks_the_loop_is_blamed_and_the_loop_works_again(block):
    async def blocking():
        await asyncio.sleep(0)
        block()

    task = Task(ROWS, done, [blocking, wait], concurrency=2)
    played = sparring.play(task, Script("blocking()", "wait()"), episodes=2, timeout=LIMIT)
    assert list(played.results["outcome"]) == ["forfeit", "failed"]
    assert re.match(rf"blocking did not .* in {block.__name__}\.", played.steps["error"][0])

    async def answer():
        return 1

    assert play(answer, timeout=30).returns == {AGENT: 1}


def test_a_hang_in_a_reward_names_it():
    def grade(reply):
        return sleep() if reply == "bad" else done(reply)

    played = sparring.play(Task(ROWS, grade), Script("bad", "done"), episodes=2, timeout=LIMIT)
    assert_only_the_first_is_stuck(played, grade)


@pytest.mark.parametrize("as_class", [False, True])
def test_a_hang_in_a_policy_stops_the_command(as_class):
    class Sleeper:
        def act(self, requests):
            sleep()

    with pytest.raises(SparringError, match=r"A policy is stuck: \S+ did not answer .*test_timeout.py, line"):
        sparring.play("kuhn", Sleeper() if as_class else lambda view: sleep(), episodes=1, timeout=LIMIT)


def test_a_tool_that_plays_episodes_of_its_own_keeps_its_limit():
    def nested():
        play(sleep, timeout=1000)

    assert_only_the_first_is_stuck(play(nested), nested)


def test_a_search_gives_its_branches_the_commands_limit():
    task = Task(ROWS, done, [sleep], safe_to_repeat=True)
    searching = sparring.load_policy({"kind": "particles", "base": Script("sleep()", "done"), "n": 2}, task)
    assert sparring.play(task, searching, episodes=1, timeout=LIMIT).returns == {AGENT: 1}


def test_a_reward_keeps_its_own_alarm_and_its_own_connection(request):
    def ring(*details):
        raise TimeoutError

    def reward(reply):
        signal.setitimer(signal.ITIMER_REAL, 0.01 if reply == "slow" else 1000)
        try:
            time.sleep(1000 if reply == "slow" else 0)
            return database.execute("select 1").fetchone()[0]
        except TimeoutError:
            return 0
        finally:
            signal.alarm(0)

    database, usual = sqlite3.connect(":memory:"), signal.signal(signal.SIGALRM, ring)
    request.addfinalizer(lambda: signal.signal(signal.SIGALRM, usual))
    played = sparring.play(Task(ROWS, reward), Script("slow", "fast"), episodes=2)
    assert [(row["outcome"], row["return"]) for row in played.results.rows()] == [("finished", 0), ("finished", 1)]


def test_a_reward_that_cancels_its_alarm_does_not_cancel_the_limit():
    def cancelling():
        signal.alarm(0)
        sleep()

    assert_only_the_first_is_stuck(play(cancelling), cancelling)


def test_threads_see_the_callers_context():
    bonus = ContextVar("bonus", default=0)
    bonus.set(2)
    assert sparring.play(Task(ROWS, lambda: bonus.get(), concurrency=2), "random", episodes=2).returns == {AGENT: 2}


@pytest.mark.parametrize("concurrency", [1, 2])
def test_an_isolated_call_is_killed(concurrency, tmp_path):
    @sparring.isolated
    def count():
        (tmp_path / "process").write_text(str(os.getpid()))
        return sum(itertools.count())

    assert_only_the_first_is_stuck(play(count, concurrency=concurrency), count)
    with suppress(FileNotFoundError), pytest.raises(ProcessLookupError):  # a busy machine may not have run it yet
        os.kill(int((tmp_path / "process").read_text()), 0)


def test_an_isolated_call_gives_its_result_or_its_error():
    @sparring.isolated
    def reward(reply: str):
        if reply == "down":
            raise Outage("No server.")
        return os._exit(0) if reply == "exit" else 6 // int(reply)

    played = sparring.play(Task(ROWS, reward), Script("2", "down", "exit", "0"), episodes=4)
    assert list(played.results["outcome"]) == ["finished", "failed", "forfeit", "forfeit"]
    assert played.results["return"][0] == 3
    assert re.search(r"ended with status 0 \(test_timeout.py, line", played.steps["error"][2])
    assert re.search(r"ZeroDivisionError.*\(test_timeout.py, line", played.steps["error"][3])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "status", "said"),
    [("sum(itertools.count())", -signal.SIGKILL, 'stuck.py", line 3 in reward'), ("os._exit(7)", 7, "os._exit")],
)
def test_what_only_a_worker_process_could_survive_is_named(tmp_path, code, status, said):
    (script := tmp_path / "stuck.py").write_text(
        "import itertools, os, sparring\n"
        "def reward():\n"
        f"    return {code}\n"
        "sparring.play(sparring.Task(['Go.'], reward), 'random', episodes=1, timeout=0.1)\n"
    )
    ended = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert ended.returncode == status
    assert said in ended.stderr
    assert "@sparring.isolated" in ended.stderr


def test_a_hang_in_a_game_of_arrays_stops_the_play():
    class Stuck(type(sparring.load_game("mini-gems"))):
        def vector_env(self, count):
            envs = super().vector_env(count)
            envs.step = lambda *arguments: sleep()
            return envs

    game = Stuck()
    seats = dict.fromkeys(game.agents, ("network", sparring.load_policy("network", game)))
    with pytest.raises(SparringError, match=r"is stuck: .*test_timeout.py, line"):
        play_vectorised(episode_specs([(game, seats)], 1, 1, 0), 10, LIMIT)


def test_a_call_that_an_async_tool_hands_to_a_thread_cannot_hold_up_the_exit():
    async def reward():
        return await asyncio.to_thread(lambda: threading.current_thread().daemon)

    assert sparring.play(Task(ROWS, reward), "random", episodes=1).returns == {AGENT: 1}


@pytest.mark.slow
def test_a_command_exits_although_a_stuck_tool_has_left_a_thread(tmp_path):
    (tmp_path / "own.py").write_text(
        "import concurrent.futures, time\n"
        "def nap(): concurrent.futures.ThreadPoolExecutor().submit(time.sleep, 1000).result()\n"
        "def move(view): return 'nap()'\n"
        "def reward(): return 0\n"
    )
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Go."}')
    (tmp_path / "task.toml").write_text('data = "rows.jsonl"\ntools = "own.py:nap"\nreward = "own.py:reward"')
    ended = cli("play", "task.toml", "own.py:move", "--episodes=1", f"--timeout={LIMIT}", cwd=tmp_path, timeout=120)
    assert ended.returncode == 0
    assert "1 forfeit" in ended.stdout
