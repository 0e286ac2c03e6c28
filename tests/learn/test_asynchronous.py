"""Rollouts that overlap the update. The tests fix the order of the two threads, so that each version is known."""

import asyncio
import os
import random
import signal
import sqlite3
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import tomli_w
import torch
from numpy.testing import assert_allclose
from transformers import AutoTokenizer

import sparring
from sparring import Interrupted, Outcome, SparringError, Task, View
from sparring.core import user_code
from sparring.learn.algorithms.policy_gradient.learner import PolicyGradient
from sparring.learn.roles import Roles
from sparring.play.background import RolloutThread
from sparring.runs import Run
from tests.helpers import SPARRING, finished, launch
from tests.learn.test_resume import signal_at
from tests.lm.test_samplers import Scripted, Stock, network_of, steps_of, token_logprobs
from tests.server.test_agents import recipe as with_agent

EPISODES = 4
LONG = 120  # seconds, after which a wait that should have ended fails its test


class Ledger:
    """What the episodes of `Guess` have done. `on_step` is called with the number of steps before each."""

    def __init__(self):
        self.changed, self.steps, self.open, self.on_step = threading.Condition(), 0, [], lambda steps: None

    def wait_for(self, steps):
        with self.changed:
            assert self.changed.wait_for(lambda: self.steps >= steps, LONG)


LEDGER = Ledger()


class Guess:
    """The agent sees its episode's task, and is paid for each b."""

    agents, safe_to_repeat = ("agent",), True

    def __init__(self, turns=1, level=0):
        self.turns, self.level = turns, level

    def start(self, seed):
        return Guessing(self, random.Random(seed).randrange(10**9))


class Levels(Guess):
    def adapted(self, metrics):
        return Levels(level=int(metrics.get("level", 0)) + 1)


class Guessing:
    def __init__(self, game, task):
        self.left, self.level, self.task = game.turns, game.level, task
        LEDGER.open.append(self)

    def to_act(self):
        return ["agent"] if self.left else []

    def view(self, agent):
        return View(observation=f"Task {self.task}, {self.left} to go", actions=["a", "b"])

    def step(self, actions):
        LEDGER.on_step(LEDGER.steps)
        self.left -= 1
        with LEDGER.changed:
            LEDGER.steps += 1
            LEDGER.changed.notify_all()
        reward = {"agent": float(actions["agent"] == "b")}
        return Outcome(rewards=reward, terminated=not self.left, metrics={"level": self.level})

    def forfeit(self, agents):
        self.left = 0
        return Outcome(terminated=True)

    def close(self):
        LEDGER.open.remove(self)


class Versioned(Stock):
    """Answers a call with the weights that it had when the call began."""

    def __init__(self, model):
        super().__init__(model)
        self.lock = threading.Lock()

    def set_weights(self, weights, version):
        with self.lock:
            super().set_weights(weights, version)

    async def generate(self, prompt, params):
        with self.lock:
            return await super().generate(prompt, params)

    async def logprobs(self, prompt, continuations):
        with self.lock:
            return await super().logprobs(prompt, continuations)


@pytest.fixture(autouse=True)
def _a_new_ledger_and_no_thread_left():
    LEDGER.__init__()
    yield
    assert not any(isinstance(thread, RolloutThread) for thread in threading.enumerate())


@pytest.fixture
def recipe(tiny):
    policy = {"kind": "hf", "model": tiny(), "temperature": 0.8, "max_new_tokens": 3, "layers": 1}
    learner = {"estimator": "reinforce", "learning_rate": 0.02, "entropy_coef": 1.0}
    run = {"game": f"{__name__}:Guess", "max_staleness": 2, "updates": 5, "episodes": EPISODES, "checkpoint_every": 1}
    return run | {"policy": policy, "learner": learner, "invalid": "random", "evaluate": {"every": 0}}


def before_each_update(monkeypatch, call):
    update = Roles.update
    monkeypatch.setattr(
        Roles, "update", lambda roles, batch: (call(int(batch.steps["update"][0])), update(roles, batch))[1]
    )


def slow_trainer(monkeypatch, ahead=2, last=5):
    """Each update waits until so many further batches have been played, which needs them to overlap it."""
    before_each_update(monkeypatch, lambda update: LEDGER.wait_for(min(update + ahead, last) * EPISODES))


def versions(run, updates=5):
    return [sorted(set(steps_of(run, update)["policy_version"])) for update in range(1, updates + 1)]


def tasks(run):
    return [steps_of(run, row["update"])["observation"].tolist() for row in Run(run).metrics()[1:]]


def assert_versions_are_true(run, update, tokenizer):
    """Against a stock Transformers model with the checkpoint that each row names."""
    steps = steps_of(run, update)
    for version in set(steps["policy_version"]):
        own = steps.take(steps["policy_version"] == version)
        expected = token_logprobs(network_of(run, version), own, tokenizer).detach()
        assert_allclose(np.concatenate(own["token_logprobs"]), expected, atol=1e-4)


@pytest.mark.parametrize(
    "policy",
    [{}, {"mode": "reason"}, {"lora_rank": 0}, {"sampler": f"{__name__}:Versioned"}],
    ids=["choose", "reason", "full-weights", "own-sampler"],
)
def test_rollouts_run_ahead_as_far_as_the_bound_and_are_corrected(recipe, tiny, tmp_path, monkeypatch, policy):
    slow_trainer(monkeypatch)
    settings = {f"policy.{key}": value for key, value in policy.items()}
    history = sparring.train(recipe, settings=settings, out=tmp_path).history[1:]
    assert versions(tmp_path) == [[0], [0], [0], [1], [2]]
    assert [(row["staleness"], row["staleness_max"]) for row in history] == [(0, 0), (1, 1), (2, 2), (2, 2), (2, 2)]
    assert LEDGER.steps == 5 * EPISODES  # none was dropped, and none played past the end
    assert all(row["trainer_idle"] >= 0 and row["sampler_idle"] >= 0 for row in history)

    tokenizer = None if "mode" in policy else AutoTokenizer.from_pretrained(tiny())
    assert_versions_are_true(tmp_path, 5, tokenizer)
    steps = steps_of(tmp_path, 5)
    trainers, samplers = (token_logprobs(network_of(tmp_path, x), steps, tokenizer).detach() for x in (4, 2))
    ratios = (trainers - samplers).exp()
    assert (ratios - 1).abs().max() > 0.02
    assert history[-1]["ratio_gap"] == pytest.approx((ratios - 1).abs().max().item(), rel=1e-3, abs=1e-3)
    assert history[-1]["importance_weight"] == pytest.approx(ratios.clamp(max=2).mean().item(), abs=1e-3)


@pytest.mark.parametrize(("sampler", "second_turn"), [("local", 0), (f"{__name__}:Versioned", 1)])
def test_weights_that_are_synced_in_the_middle_of_an_episode(recipe, tiny, tmp_path, monkeypatch, sampler, second_turn):
    """Update 1 falls between the two turns of batch 2. A server changes over at once, and our replica after it."""
    between_turns, synced = threading.Event(), threading.Event()
    LEDGER.on_step = lambda steps: steps == 2 * EPISODES and (between_turns.set(), synced.wait(LONG))
    before_each_update(monkeypatch, lambda update: between_turns.wait(LONG))
    settings = {"game": f"{__name__}:Guess(turns=2)", "updates": 2, "policy.sampler": sampler}
    sparring.train(recipe, settings=settings, out=tmp_path, progress=lambda row, _: row["update"] and synced.set())
    steps = steps_of(tmp_path, 2)
    assert steps["policy_version"].tolist() == [second_turn * turn for turn in steps["turn"]]
    assert_versions_are_true(tmp_path, 2, AutoTokenizer.from_pretrained(tiny()))
    assert Run(tmp_path).metrics()[2]["staleness"] == 1 - second_turn / 2


def test_a_sampler_that_is_synced_less_often_is_held_to_the_same_bound(recipe, tiny, tmp_path, monkeypatch):
    before_each_update(monkeypatch, lambda update: LEDGER.wait_for({1: 3, 2: 3}.get(update, 5) * EPISODES))
    sparring.train(recipe, settings={"learner.sync_every": 2}, out=tmp_path)
    assert versions(tmp_path) == [[0], [0], [0], [2], [2]]
    assert_versions_are_true(tmp_path, 5, AutoTokenizer.from_pretrained(tiny()))


def test_a_warm_start_is_over_before_any_rollout_begins(recipe, tiny, tmp_path, monkeypatch):
    before_each_update(monkeypatch, lambda update: LEDGER.wait_for((update if update < 3 else 5) * EPISODES))
    sparring.train(recipe, settings={"warm_start": {"teacher": "random", "updates": 2}}, out=tmp_path)
    assert versions(tmp_path) == [[0], [1], [2], [2], [2]]
    assert_versions_are_true(tmp_path, 5, AutoTokenizer.from_pretrained(tiny()))


def test_a_curriculum_goes_by_the_last_batch_that_was_learnt_from(recipe, tmp_path):
    history = sparring.train(recipe, settings={"game": f"{__name__}:Levels", "max_staleness": 1}, out=tmp_path).history
    assert [row["game/level"] for row in history[1:]] == [1, 1, 2, 2, 3]


@pytest.mark.parametrize(
    "settings",
    [
        {"game": "kuhn", "roles": {"player_0": {}, "player_1": {}}},
        {"game": "kuhn", "roles.player_1.policy": "hf:MODEL"},
        {"game": "maze", "horizon": {"limits": [1, 2], "every": 1}, "learner.estimator": "gae"},
        {"group_size": 2, "resample": 2},
        {"learner.estimator": "distill", "teacher.context": "Say b."},
        {"learner.estimator": "remax", "learner.kl_coef": 0.1},
        {"learner.estimator": "aapo"},
        {"game": f"{__name__}:Guess(turns=2)", "learner.estimator": "spo-tree(interval=1, depth=1)"},
        {"learner.estimator": "spo-chain"},
    ],
    ids=["roles", "frozen", "horizon", "resample", "teacher", "greedy", "reference", "tree", "branches"],
)
def test_while_the_weights_stand_still_the_rows_are_those_of_the_synchronous_loop(recipe, tiny, tmp_path, settings):
    settings = {key: x.replace("MODEL", tiny()) if isinstance(x, str) else x for key, x in settings.items()}
    settings |= {"updates": 3, "learner.learning_rate": 1e-30}
    for bound in (0, 2):
        sparring.train(recipe, settings=settings | {"max_staleness": bound}, out=tmp_path / str(bound))
    for update in (1, 2, 3):
        expected, found = (steps_of(tmp_path / name, update) for name in "02")
        assert set(found.arrow.column_names) == set(expected.arrow.column_names)
        for name in set(expected.arrow.column_names) - {"policy_version"}:
            ours, theirs = found.arrow[name].to_pylist(), expected.arrow[name].to_pylist()
            if "double" in str(expected.arrow[name].type) or "float" in str(expected.arrow[name].type):
                ours, theirs = (np.hstack([x or 0.0 for x in column]).astype(float) for column in (ours, theirs))
                assert_allclose(ours, theirs, atol=1e-4, err_msg=name)
            else:
                assert ours == theirs, name


@pytest.mark.parametrize("settings", [{"evaluate": {"every": 1, "episodes": 2}}, {"learner.estimator": "remax"}])
def test_evaluation_and_further_rollouts_have_the_game_to_themselves(recipe, tmp_path, monkeypatch, settings):
    start, starters = Guess.start, []

    def noted(game, seed):
        state = start(game, seed)
        state.in_background = threading.current_thread().name != "MainThread"
        starters.append({other.in_background for other in LEDGER.open if other.left})
        return state

    monkeypatch.setattr(Guess, "start", noted)
    LEDGER.on_step = lambda steps: time.sleep(0.02)  # so that without a pause they would meet
    sparring.train(recipe, settings=settings | {"timeout": 0, "updates": 3}, out=tmp_path)
    assert {True} in starters
    assert {False} in starters
    assert {True, False} not in starters


def test_a_run_that_is_stopped_with_batches_ahead_loses_and_repeats_no_task(recipe, tiny, tmp_path, monkeypatch):
    sparring.train(recipe, settings={"max_staleness": 0}, out=tmp_path / "whole")
    LEDGER.__init__()
    with monkeypatch.context() as patch:
        slow_trainer(patch)
        with pytest.raises(Interrupted, match="Saved update 2"):
            sparring.train(recipe, out=tmp_path / "run", progress=signal_at(1))
    assert LEDGER.steps == 4 * EPISODES
    LEDGER.steps = 2 * EPISODES
    slow_trainer(monkeypatch)
    sparring.train(resume=tmp_path / "run")
    assert tasks(tmp_path / "run") == tasks(tmp_path / "whole")
    assert len({task for batch in tasks(tmp_path / "run") for task in batch}) == 5 * EPISODES
    assert versions(tmp_path / "run") == [[0], [0], [2], [2], [2]]
    assert_versions_are_true(tmp_path / "run", 5, AutoTokenizer.from_pretrained(tiny()))


def test_a_pool_is_drawn_from_ahead_and_counts_each_game_once(recipe, tiny, tmp_path):
    """Batch n is drawn after update n - 3, from that checkpoint and the first. The resume draws three at once."""
    pool = {"mode": "match-quality", "every": 1, "active": 2, "size": 1}
    with pytest.raises(Interrupted, match="Saved update 4"):
        sparring.train(recipe | {"game": "kuhn", "pool": pool, "updates": 8}, out=tmp_path, progress=signal_at(3))
    assert sum(row["games"] for row in Run(tmp_path).checkpoint().read_pool()["games"]) == 4 * EPISODES
    sparring.train(resume=tmp_path)
    assert sum(row["games"] for row in Run(tmp_path).checkpoint().read_pool()["games"]) == 8 * EPISODES
    for update, newest in zip(range(1, 9), [0, 0, 0, 1, 4, 4, 4, 5], strict=True):
        met = set(steps_of(tmp_path, update)["policy"]) - {"learner"}
        assert met in ({f"learner@{newest}"}, {"learner@0"})


class Doomed(Guess):
    """Kills its process as it starts the fifth batch, which is after update 2 and before update 5."""

    def start(self, seed):
        if os.environ.get("DOOMED") and LEDGER.steps == 4 * EPISODES:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().start(seed)


@pytest.mark.slow
def test_a_killed_run_loses_and_repeats_no_task(recipe, tmp_path):
    recipe |= {"game": f"{__file__}:Doomed", "updates": 7, "checkpoint_every": 2}
    (tmp_path / "recipe.toml").write_text(tomli_w.dumps(recipe))
    command = [*SPARRING, "train", tmp_path / "recipe.toml", "--out", tmp_path / "run"]
    assert subprocess.run(command, env=os.environ | {"DOOMED": "1"}).returncode == -signal.SIGKILL
    assert Run(tmp_path / "run").checkpoint().update in (2, 4)
    sparring.train(resume=tmp_path / "run")
    sparring.train(recipe, settings={"max_staleness": 0}, out=tmp_path / "whole")
    assert tasks(tmp_path / "run") == tasks(tmp_path / "whole")
    assert len(tasks(tmp_path / "run")) == 7


def test_an_error_ahead_is_raised_once_the_batches_before_it_are_learnt_from(recipe, tmp_path):
    def fail(steps):
        if steps == 2 * EPISODES:
            raise SparringError("Out of tasks.")

    LEDGER.on_step = fail
    with pytest.raises(SparringError, match=r"Out of tasks\. What was saved stands"):
        sparring.train(recipe, out=tmp_path)
    assert Run(tmp_path).checkpoint().update == 2
    assert LEDGER.steps == 2 * EPISODES  # no later batch was begun


class Silent(Stock):
    """Never answers for the second batch."""

    asked = threading.Event()

    async def logprobs(self, prompt, continuations):
        if LEDGER.steps:
            self.asked.set()
            await asyncio.sleep(LONG)
        return await super().logprobs(prompt, continuations)


def test_a_second_ctrl_c_ends_the_batch_in_progress_and_closes_its_episodes(recipe, tmp_path, monkeypatch):
    def press_twice(update):
        assert Silent.asked.wait(LONG)
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    before_each_update(monkeypatch, press_twice)
    with pytest.raises(Interrupted, match="The last checkpoint stands"):
        sparring.train(recipe, settings={"policy.sampler": f"{__name__}:Silent"}, out=tmp_path)
    assert LEDGER.open == []


def spin(*arguments):
    while True:
        pass


def spinner(view):
    return spin()


def test_time_limits_hold_on_the_rollout_thread(recipe, tmp_path):
    LEDGER.on_step = lambda steps: steps == EPISODES + 3 and spin()
    history = sparring.train(recipe, settings={"timeout": 1, "updates": 2}, out=tmp_path / "game").history
    assert [row.get("failed_episodes") for row in history[1:]] == [None, 1]
    settings = {"game": "kuhn", "roles.player_1.policy": f"{__name__}:spinner", "timeout": 0.2}
    with pytest.raises(SparringError, match="A policy is stuck: spinner did not answer"):
        sparring.train(recipe, settings=settings, out=tmp_path / "policy")


@pytest.mark.parametrize("needs", ["signal", "connection", "directory"])
def test_code_that_cannot_leave_the_main_thread_is_refused(recipe, tmp_path, monkeypatch, needs):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(user_code, "_moved", {})
    connection = sqlite3.connect(":memory:")
    call, complaint = {
        "signal": (lambda: signal.signal(signal.SIGALRM, signal.SIG_DFL), "needs the main thread"),
        "connection": (lambda: connection.execute("select 1"), "needs the main thread"),
        "directory": (lambda: os.chdir(Path.home()), "changes the working directory"),
    }[needs]
    LEDGER.on_step = lambda steps: steps == EPISODES - 1 and call()
    with pytest.raises(SparringError, match=f"Your code {complaint}.*set max_staleness=0"):
        sparring.train(recipe, out=tmp_path / "run")
    connection.close()
    assert len(Run(tmp_path / "run").metrics()) == 1


def alarmed(reply: str):
    """Sets a handler, as a tool or as a reward."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    return 1.0


def unpaid(reply):
    return 0.0


class Caller(Scripted):
    def __init__(self, model):
        self.model = model
        call = '<tool_call>{"name": "alarmed", "arguments": {"reply": "x"}}</tool_call><|end|>'
        super().__init__(AutoTokenizer.from_pretrained(model), call)


@pytest.mark.parametrize("uses", [{"tools": [alarmed], "reward": unpaid}, {"reward": alarmed}], ids=["tool", "reward"])
def test_nor_does_such_a_tool_or_reward_count_against_the_agent(recipe, tmp_path, uses):
    settings = {"game": Task([{"prompt": "Go.", "answer": "x"}], **uses), "episodes": 1, "evaluate.hold_out": 0}
    settings |= {"policy.sampler": f"{__name__}:Caller", "policy.max_new_tokens": 99}
    with pytest.raises(SparringError, match=r"^Your code needs the main thread\. [^.]*signal only works in main"):
        sparring.train(recipe, settings=settings, out=tmp_path)


class Deaf(Stock):
    def set_weights(self, weights, version):
        pass


def test_a_sampler_that_keeps_its_old_weights_is_caught(recipe, tmp_path):
    with pytest.raises(SparringError, match="gave version 0 for update 4, under max_staleness = 2"):
        sparring.train(recipe, settings={"policy.sampler": f"{__name__}:Deaf"}, out=tmp_path)


class Exploring(PolicyGradient):
    def exploring(self):
        return super().exploring()


@pytest.mark.parametrize(
    ("changes", "options", "complaint"),
    [
        ({"max_staleness": -1}, {}, "max_staleness: input should be greater than or equal to 0"),
        ({"policy": "trainable-table"}, {}, "Only a language model's rollouts"),
        ({"policy": "network", "game": "kuhn", "learner": "ppo"}, {}, "Only a language model's rollouts"),
        ({"learner": "clone", "data": {"policy": "random", "episodes": 2}}, {}, "clone has no rollouts"),
        ({"learner": f"{__name__}:Exploring"}, {}, "has its own `exploring`"),
        ({"learner": {"sync_every": 4}}, {}, "rows get 3 versions old"),
        ({}, {"workers": 1}, "not sent to Ray workers"),
    ],
)
def test_what_cannot_overlap_is_refused_before_a_run_begins(recipe, tmp_path, changes, options, complaint):
    with pytest.raises(SparringError, match=complaint):
        sparring.train(recipe | changes, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_two_models_in_one_process_share_torchs_threads(recipe, tmp_path, monkeypatch, request):
    usual, seen = torch.get_num_threads(), set()
    request.addfinalizer(lambda: torch.set_num_threads(usual))
    torch.set_num_threads(2)
    LEDGER.on_step = lambda steps: seen.add(("rollouts", torch.get_num_threads()))
    before_each_update(monkeypatch, lambda update: seen.add(("update", torch.get_num_threads())))
    sparring.train(recipe, settings={"updates": 2, "timeout": 0}, out=tmp_path)
    assert seen == {("rollouts", 1), ("update", 1)}
    assert torch.get_num_threads() == 2


def test_a_run_that_replaces_another_plays_each_batch_once(recipe, tmp_path):
    sparring.train(recipe, settings={"updates": 1}, out=tmp_path)
    sparring.train(recipe, out=tmp_path, force=True)
    assert LEDGER.steps == 6 * EPISODES
    assert len({task for batch in tasks(tmp_path) for task in batch}) == 5 * EPISODES


@pytest.mark.slow
def test_rollouts_on_a_server(recipe, tiny, tmp_path):
    with sparring.serve(f"hf:{tiny()}", sampler=True, port=0) as url:
        sparring.train(recipe, settings={"policy.sampler": f"vllm:{url}", "policy.mode": "reason"}, out=tmp_path)
    for update in range(1, 6):
        assert_versions_are_true(tmp_path, update, None)


@pytest.mark.slow
def test_an_outside_agent_makes_its_calls_while_the_trainer_learns(tiny, tmp_path):
    history = sparring.train(with_agent(tiny(), updates=4, max_staleness=1), out=tmp_path).history[1:]
    assert [row["staleness_max"] <= 1 for row in history] == [True] * 4
    assert not any("failed_episodes" in row for row in history)


@pytest.mark.slow
def test_two_ranks_learn_from_the_rollouts_of_the_first(recipe, tiny, tmp_path):
    (tmp_path / "recipe.toml").write_text(tomli_w.dumps(recipe | {"game": "kuhn", "evaluate": {"every": 2}}))
    command = ["-m", "sparring", "train", tmp_path / "recipe.toml", "--out", tmp_path / "run"]
    done = finished(launch("--multi_gpu", "--num_processes=2", *command))
    assert done.returncode == 0, done.stderr
    assert all(row["staleness_max"] <= 2 for row in Run(tmp_path / "run").metrics()[1:])
    assert_versions_are_true(tmp_path / "run", 5, AutoTokenizer.from_pretrained(tiny()))
