"""Where every policy is remote or scripted, no episode waits for another, and the tables are those of lockstep.

The slow call in each test waits for the other episodes to end, so in lockstep it would wait in vain.
"""

import asyncio
import sqlite3
import threading
import time

import pytest

import sparring
from sparring import Decision, SparringError, Task
from sparring.core.errors import Fatal

PATIENCE = 20  # seconds, which only a failing test waits
TURNS = 3


def rows(count):
    return [{"prompt": str(number)} for number in range(count)]


def worker(view):
    """Calls the tool `work` a few times with its task's number, and then answers."""
    turn = sum(message.role == "assistant" for message in view.messages)
    return "done" if turn == TURNS else f"work(task={view.messages[0].content}, turn={turn})"


class InLockstep:
    """The same actions from a class, which gets fixed batches."""

    def __init__(self, function=worker):
        self.function, self.batches = function, []

    def act(self, requests):
        self.batches.append([request.episode for request in requests])
        return [Decision(self.function(request.view)) for request in requests]


class Race:
    """A reward that tells when all episodes but one have ended."""

    def __init__(self, episodes):
        self.others_ended = threading.Event()
        self._ends = iter(range(episodes - 1, -1, -1))

    def reward(self, messages):
        if next(self._ends) == 1:
            self.others_ended.set()
        return float(all(message.content != "false" for message in messages))


def test_a_slow_async_tool_stalls_no_other_episode():
    race = Race(6)

    async def work(task: int, turn: int):
        return (task, turn) != (0, 0) or await asyncio.to_thread(race.others_ended.wait, PATIENCE)

    async def reward(messages):
        return race.reward(messages)

    assert sparring.play(Task(rows(6), reward, [work]), worker, episodes=6).results["return"].tolist() == [1] * 6


def test_a_slow_plain_tool_stalls_none_even_with_more_episodes_than_concurrency():
    race, inside, most = Race(9), set(), []

    def work(task: int, turn: int):
        inside.add(task)
        most.append(len(inside))
        in_time = (task, turn) != (0, 0) or race.others_ended.wait(PATIENCE)
        inside.remove(task)
        return in_time

    played = sparring.play(Task(rows(9), race.reward, [work], concurrency=2), worker, episodes=9)
    assert played.results["return"].tolist() == [1] * 9
    assert max(most) == 2


def test_the_tables_are_those_of_lockstep_although_the_episodes_end_in_reverse():
    ended = [threading.Event() for _ in range(5)]
    ended[-1].set()

    def work(task: int, turn: int):
        return turn < TURNS - 1 or ended[task + 1].wait(PATIENCE)

    def reward(prompt):
        ended[int(prompt)].set()
        return int(prompt)

    task = Task(rows(4), reward, [work], concurrency=4)
    independent = sparring.play(task, worker, episodes=4)
    lockstep = sparring.play(task, policy := InLockstep(), episodes=4)
    assert policy.batches == [[0, 1, 2, 3]] * (TURNS + 1)
    assert independent.steps.without("policy").rows() == lockstep.steps.without("policy").rows()
    assert independent.results.without("policy").rows() == lockstep.results.without("policy").rows()


def test_a_function_stays_on_the_callers_thread_and_an_episode_on_its_own():
    threads = set()

    class Store:
        def __init__(self):
            self._database = sqlite3.connect(":memory:")  # which refuses any other thread

        def work(self, task: int, turn: int):
            return self._database.execute("select 1").fetchone()

    def policy(view):
        threads.add(threading.current_thread())
        return worker(view)

    played = sparring.play(Task(rows(8), lambda: 1, Store, concurrency=3), policy, episodes=8)
    assert played.results.metrics() == {"tool_calls": TURNS, "tool_errors": 0}
    assert threads == {threading.current_thread()}


def test_a_hang_is_broken_off_while_the_caller_is_busy_in_a_policy():
    broken_off = threading.Event()

    def work(task: int, turn: int):
        try:
            while task == 0:
                time.sleep(0.001)
        finally:
            if task == 0:
                broken_off.set()

    def policy(view):
        if view.messages[0].content == "1" and len(view.messages) > 1 and hanging.is_set():
            assert broken_off.wait(PATIENCE)
        if view.messages[0].content == "0":
            hanging.set()
        return worker(view)

    hanging, played = threading.Event(), []
    task = Task(rows(2), lambda: 1, [work], concurrency=2, worst_return=-1)
    # Off the main thread a policy has no time limit, so it can outwait the tool's.
    caller = threading.Thread(target=lambda: played.append(sparring.play(task, policy, episodes=2, timeout=0.5)))
    caller.start()
    caller.join()
    assert sorted((row["outcome"], row["return"]) for row in played[0].results.rows()) == [
        ("finished", 1),
        ("forfeit", -1),
    ]


def test_when_every_episode_hangs_the_rest_are_not_waited_for():
    calls, over = set(), threading.Event()

    def work(task: int, turn: int):
        calls.add(task)
        while not over.wait(0.001):
            pass

    with pytest.raises(SparringError, match="Every episode so far is stuck: work did not answer"):
        sparring.play(Task(rows(60), lambda: 1, [work], concurrency=5), worker, episodes=60, timeout=0.5)
    over.set()
    assert len(calls) < 60


@pytest.mark.parametrize("error", [Fatal, KeyboardInterrupt])
def test_an_error_or_ctrl_c_ends_the_play_at_once_and_closes_every_episode(error):
    started, release, opened, closed = threading.Event(), threading.Event(), [], []

    class Store:
        def __init__(self):
            opened.append(self)

        def work(self, task: int, turn: int):
            if task == 0:
                started.set()
                release.wait(PATIENCE)
            elif started.wait(PATIENCE):
                raise error

        def close(self):
            closed.append((self, release.is_set()))

    with pytest.raises(error):
        sparring.play(Task(rows(2), lambda: 1, Store, concurrency=2), worker, episodes=2)
    release.set()
    assert set(closed) == {(store, False) for store in opened}
