"""An outage, a crash or a hang costs its own episode, and is never scored."""

import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sparring
from sparring import Decision, Outage, Outcome, SparringError, Steps, View
from sparring.runs import Run
from tests.helpers import ROOT, Script, cli


class Flaky:
    """One move, which pays 1 or 0, or makes trouble."""

    agents = ("a",)

    def __init__(self, moves=("win", "lose", "down", "crash", "hang", "spin"), concurrency=1):
        self.concurrency = concurrency
        self.moves, self.over, self._woken, self._closed = list(moves), False, threading.Event(), []

    def start(self, seed):
        state = Flaky(self.moves)
        state._woken, state._closed = self._woken, self._closed
        state._database = sqlite3.connect(":memory:", check_same_thread=self.concurrency == 1)
        return state

    def to_act(self):
        return () if self.over else self.agents

    def view(self, agent):
        return View(observation="", actions=self.moves)

    def step(self, actions):
        self._database.execute("select 1")
        match actions["a"]:
            case "down":
                raise Outage("The server is down.")
            case "crash":
                return {}["key"]
            case "hang":
                self._woken.wait()
            case "spin":
                while True:
                    pass
        self.over = True
        return Outcome(rewards={"a": float(actions["a"] != "lose")}, terminated=True)

    def close(self):
        self._database.close()
        self._closed.append(self)


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ("down", "The server is down"),
        ("crash", "KeyError: 'key' (test_outages.py, line"),
        ("hang", "did not answer within 1 s"),
        ("spin", "did not answer within 1 s"),
    ],
)
@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_group_of_a_win_a_loss_and_a_failure(trouble, cause, concurrency, caplog):
    game = Flaky(concurrency=concurrency)
    played = sparring.play(game, Script("win", "lose", trouble), episodes=3, group_size=3, timeout=1)
    game._woken.set()  # a late answer must change nothing
    for thread in threading.enumerate():
        if thread.name == "sparring-game":
            thread.join(10)
            assert not thread.is_alive()
    assert played.returns == {"a": 0.5}
    assert played.results.outcomes() == {"finished": 2, "failed": 1}
    assert [row["return"] for row in played.results.rows()] == [1, 0, None]
    assert played.steps["failed"].tolist() == [False, False, True]
    assert cause in played.steps["error"][2]
    assert "1 of 3 episodes failed" in caplog.text
    assert cause in caplog.text
    assert sparring.credit(played.steps, method="dr-grpo").steps["advantage"].tolist() == [0.5, -0.5, 0]
    assert len(game._closed) == 3


@pytest.mark.parametrize("concurrency", [1, 2])
def test_the_episodes_behind_a_stuck_one_go_on(concurrency):
    game = Flaky(concurrency=concurrency)
    played = sparring.play(game, Script("hang", "win", "lose", "hang", "win"), episodes=5, timeout=1)
    game._woken.set()
    assert [row["return"] for row in played.results.rows()] == [None, 1, 0, None, 1]


@pytest.mark.slow
def test_the_process_exits_although_a_game_sleeps_for_ever():
    code = "import sparring; from tests.play.test_outages import *; "
    code += "print(sparring.play(Flaky(concurrency=2), Script('win', 'hang'), episodes=2, timeout=0.5).returns)"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "{'a': 1.0}\n")


def test_a_policys_outage_is_no_invalid_action():
    def patchy(view):
        if "king" in view.observation:
            raise Outage("No connection.")
        return "bet"

    played = sparring.play("kuhn", patchy, episodes=30)
    assert played.results.outcomes().keys() == {"failed", "finished"}
    assert played.results.invalid_rate() == 0
    assert set(played.results.sound()["return"]) == {2, -2}


def test_a_failed_action_fails_the_rows_of_a_simultaneous_one():
    class Half:
        def act(self, requests):
            return [
                Decision("Rock") if r.episode or r.agent[-1] == "1" else Decision(None, error="x") for r in requests
            ]

    assert (
        sparring.play("openspiel:matrix_rps", Half(), episodes=2).steps["failed"].tolist() == [True] * 2 + [False] * 2
    )


def test_when_everything_fails_the_cause_is_the_error(tmp_path):
    with pytest.raises(SparringError, match=r"Every episode failed \(5 of 5\). The cause: KeyError") as raised:
        sparring.play(Flaky(["crash"]), "random", episodes=5)
    assert isinstance(raised.value.__cause__, KeyError)
    with pytest.raises(SparringError, match=r"\(32 of 32\)"):
        sparring.play(Flaky(["down"]), "random", episodes=1000, at_once=1)
    with pytest.raises(SparringError, match="Every episode so far is stuck"):
        sparring.play(game := Flaky(["hang"]), "random", episodes=1000, timeout=0.2)
    game._woken.set()
    with pytest.raises(SparringError, match=r"The server is down.*resume with"):
        sparring.train("kuhn-table", out=tmp_path, settings={"game": Flaky(["down"]), "evaluate.every": 0})


def test_the_command_line_counts_failures():
    done = cli("play", "tests.play.test_outages:Flaky(moves=[win, down])", "random", "--episodes=20", cwd=ROOT)
    assert "1.0000" in done.stdout
    assert " failed" in done.stdout
    assert "The server is down" in done.stderr


@pytest.mark.parametrize("estimator", ["grpo", "remax", "aapo", "spo-chain", "gae"])
def test_training_neither_punishes_nor_rewards_the_action_that_met_an_outage(tmp_path, estimator):
    settings = {"game": Flaky(["win", "lose", "down"]), "updates": 2, "episodes": 32, "group_size": 8}
    settings |= {"learner.estimator": estimator, "evaluate.episodes": 20, "learner.entropy_coef": 0}
    trained = sparring.train("kuhn-table", out=tmp_path, settings=settings)
    steps = Steps.read(Run(tmp_path).step_files()[-1])
    down = steps["action"] == "down"
    assert trained.metrics["failed_episodes"] == down.sum() > 0
    assert trained.metrics["return/a"] == pytest.approx(np.mean(steps["action"][~down] == "win"))
    assert not steps["advantage"][down].any()
    assert not steps["trained"][down].any()
    assert trained.history[0]["eval/failed_episodes"] > 0


def test_a_game_runs_on_the_callers_thread_and_leaves_its_signals_as_they_were():
    threads, game, handler = set(), Flaky(["win"]), signal.getsignal(signal.SIGALRM)
    start, game.start = game.start, lambda seed: threads.add(threading.current_thread()) or start(seed)
    sparring.play(game, "random", episodes=2)
    assert threads == {threading.current_thread()}
    assert (signal.getsignal(signal.SIGALRM), signal.getitimer(signal.ITIMER_REAL)) == (handler, (0, 0))


def test_a_hang_is_given_up_off_the_main_thread_too():
    with ThreadPoolExecutor() as other:
        playing = other.submit(sparring.play, game := Flaky(), Script("win", "hang"), episodes=2, timeout=1)
        assert playing.result().results.outcomes() == {"finished": 1, "failed": 1}
    game._woken.set()


def test_steps_of_a_concurrent_game_overlap():
    class Meeting(Flaky):
        barrier = threading.Barrier(4)

        def start(self, seed):
            self.barrier.wait(30)
            return super().start(seed)

    assert sparring.play(Meeting(["win"], 4), "random", episodes=8).results.outcomes() == {"finished": 8}


def test_a_list_of_tasks_is_gone_through_before_any_comes_again():
    game = Flaky(["win"])
    game.task_count = 5
    tasks = sparring.play(game, "random", episodes=30, group_size=2).results["seed"][::2] % 5
    assert [sorted(lap) for lap in tasks.reshape(3, 5)] == [[0, 1, 2, 3, 4]] * 3
    assert len({tuple(lap) for lap in tasks.reshape(3, 5)}) > 1
