"""The store of past episodes, what it adds to a batch, which tasks are posed, and A3T's tries."""

import math
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sparring
from sparring import Interrupted, Request, SparringError, Steps
from sparring.learn.build import build_trainer
from sparring.learn.config import Config
from sparring.learn.replay_settings import ReplaySettings
from sparring.learn.sources.base import Source
from sparring.learn.sources.replay import Replay
from sparring.learn.sources.retries import Exploring
from sparring.learn.sources.store import EpisodeStore
from sparring.runs import Run
from tests.helpers import run_contents
from tests.learn.test_resume import signal_at

TABLE = {"policy": "trainable-table", "evaluate": {"every": 0, "hold_out": 0}}
CLIPPED = {"estimator": "grpo", "loss": "ppo-clip"}
CLONING = {"estimator": "signed", "loss": "reinforce"}


class Scripted(Source):
    """Each batch has a group for each task, with these returns. A row's `tokens` say where it came from."""

    metrics = {"return/a": 0.25}  # noqa: RUF012

    def __init__(self, batches):
        self.batches = batches

    def next(self, update):
        about = {"game": "g", "agent": "a", "policy": "ours", "policy_version": update - 1}
        rows = [
            about | {"group": 10 * update + group, "task": task, "reward": float(x), "tokens": [update, index]}
            for group, (task, returns) in enumerate(self.batches[update - 1].items())
            for index, x in enumerate(returns)
        ]
        return Steps([row | {"episode": episode} for episode, row in enumerate(rows)])


def replayed(*batches, **settings):
    """The last batch, and the wrapper."""
    config = Config(game="lock", replay=settings)
    source = Replay(Scripted(batches), EpisodeStore(config.replay.capacity, "replay"), ["ours"], config)
    return [source.next(update + 1) for update in range(len(batches))][-1], source


def gained(steps):
    return [(row["group"], row["task"], row["tokens"]) for row in steps.rows() if row["replayed"]]


def trainer_for(**recipe):
    return build_trainer(Config.model_validate(TABLE | recipe))


def stored_steps(run):
    return [Steps.read(file) for file in Run(run.path).step_files()]


MIXED = {"x": [1, 0, 1], "y": [0, 1, 0], "z": [1, 0, 0]}
TIED = {"y": [0, 0, 0], "x": [1, 1, 1], "z": [1, 0, 1], "new": [0, 0, 0]}


def test_a_tied_group_gains_the_latest_opposite_of_its_own_task():
    steps, source = replayed(MIXED, TIED)
    assert gained(steps) == [(20, "y", [1, 1]), (21, "x", [1, 1])]
    assert steps["policy_version"].tolist() == [1] * 12 + [0] * 2
    assert len(set(steps["episode"])) == 14
    assert source.metrics == {"return/a": 0.25, "replay/episodes": 2, "replay/stored": 7}
    assert gained(replayed(MIXED, TIED, mode="failed")[0]) == [(20, "y", [1, 1])]


def test_a_group_gains_count_episodes_and_no_more_are_kept():
    steps, source = replayed({"x": [1, 1]}, {"x": [0, 1]}, {"x": [0, 0]}, mode="failed", count=2)
    assert gained(steps) == [(30, "x", [1, 1]), (30, "x", [2, 1])]
    assert source.metrics["replay/stored"] == 2


def test_a_success_takes_the_place_of_a_random_member():
    lost = Counter()
    for idle in range(12):
        batches = [{"x": [1, 0.5]}, *[{"y": [0]}] * idle, {"x": [0, 0.5, 0]}]
        steps, _ = replayed(*batches, mode="failed", replace=True, success_above=0.5)
        assert (len(steps), steps.rows()[-1]["tokens"]) == (3, [1, 0])
        lost.update({0, 1, 2} - set(steps["episode"]))
    assert lost.keys() == {0, 1, 2}


def test_the_whole_store_is_bounded_and_grouped_by_task():
    steps, source = replayed({"x": [1, 0], "y": [1]}, {"z": [0], "y": [0]}, {"y": [1]}, mode="all", capacity=4)
    assert gained(steps) == [(10, "x", [1, 1]), (30, "y", [1, 0]), (20, "z", [2, 0]), (30, "y", [2, 0])]
    assert source.metrics["replay/stored"] == 4


def test_a_stale_row_has_the_ratio_to_the_policy_that_sampled_it():
    """On one dial, a group of 2 that failed gains a success that was sampled at 1/2, and now has the chance p."""
    learner = {"estimator": "dr-grpo", "loss": "ppo-clip(aggregate=token-sum)", "optimizer": "sgd", "max_grad_norm": 0}
    trainer = trainer_for(game="lock(length=1)", episodes=2, group_size=2, replay={"tasks": 1}, learner=learner)
    roles, view, p = trainer.roles, sparring.load_game("lock(length=1)").view(0), 1e-3
    update = next(n for n in range(1, 20) if trainer.source.next(n)["reward"].any())
    roles.policy.assign("player_0", view.observation, "left", math.log(p / (1 - p)))
    roles.sync(update)
    batch = roles.credit(trainer.source.next(update + 1))
    assert_allclose(batch.table()["logprob"], np.log([1 - p, 1 - p, 0.5]))
    # The failures have A = -1/3 at the ratio 1, and the success A = 2/3 at the ratio 2p.
    gradient = 2 * p / 3 + 2 / 3 * 2 * p * (1 - p)
    assert roles.update(batch)["grad_norm"] == pytest.approx(math.sqrt(2) * gradient)


def test_logged_returns_and_the_cycle_of_tasks(tmp_path):
    recipe = {"game": "maze(turns=6)", "updates": 6, "episodes": 6, "group_size": 3, "replay": {"tasks": 3}}
    run = sparring.train(TABLE | recipe | {"learner": CLIPPED}, out=tmp_path)
    order, starts = [], set()
    for row, steps in zip(run.history[1:], stored_steps(run), strict=True):
        fresh = steps.take(~steps.flag("replayed"))
        assert (row["return"], row["decisions"]) == (pytest.approx(fresh["reward"].sum() / 6), len(fresh))
        order += dict.fromkeys(fresh["task"])
        starts |= {(x["task"], x["observation"]) for x in steps.rows() if x["turn"] == 0}
    assert any(row["replay/episodes"] for row in run.history[1:])
    assert (order, len(starts)) == ([*"012"] * 4, 3)


def test_each_pass_skips_the_solved_tasks_until_none_is_left():
    game, replay = sparring.load_game("shop"), {"mode": "off", "prune": 0.9, "success_above": 0.5}
    trainer = trainer_for(game="shop", episodes=24, group_size=4, replay=replay, learner=CLIPPED)

    def teach(task, logit=50):
        state = game.start(task)
        while state.to_act():
            view = state.view("player_0")
            trainer.roles.policy.assign("player_0", view.observation, action := game.bots["solver"](view), logit)
            state.step({"player_0": action})

    def posed(updates):
        rows = [row for n in updates for row in trainer.source.next(n).rows() if row["turn"] == 0]
        return sorted(int(row["task"]) for row in rows[::4])

    for task in range(12, 36):
        teach(task)
    assert posed(range(1, 7)) == [*range(36)]
    assert posed(range(7, 11)) == sorted([*range(12)] * 2)
    assert trainer.source.metrics["replay/pruned"] == 24
    for task in range(12):
        teach(task)
    posed([11, 12])
    assert trainer.source.metrics["replay/pruned"] == 0


@pytest.mark.parametrize(("estimator", "expected"), [("signed", lambda p: 2 - p), ("reinforce", lambda p: 2 - 2 * p)])
@pytest.mark.parametrize("p", [0.5, 0.2])
def test_the_gradient_at_a_fork(estimator, expected, p):
    learner = {"estimator": estimator, "loss": "reinforce(aggregate=token-sum)", "optimizer": "sgd", "max_grad_norm": 0}
    roles = trainer_for(game="lock(length=1)", learner=learner).roles
    roles.policy.assign("player_0", "fork", "good", math.log(p / (1 - p)))
    about = {"policy": "learner", "agent": "player_0", "observation": "fork", "legal": ["good", "bad"], "logprob": -1.0}
    moves = enumerate(["good", "good", "bad"])
    batch = roles.credit(Steps([about | {"episode": n, "action": x, "reward": float(x == "good")} for n, x in moves]))
    assert roles.update(batch)["grad_norm"] == pytest.approx(math.sqrt(2) * expected(p))


def test_a_try_gets_past_a_choice_that_is_sure_and_wrong():
    replay, size = {"mode": "off", "tries": 2}, 1200
    trainer = trainer_for(game="lock(length=3)", episodes=size, replay=replay, learner=CLONING)
    for dial, action in enumerate(["left", "left", "right"]):
        trainer.roles.policy.assign("player_0", f"You are at dial {dial + 1}.", action, 50)
    steps, metrics = trainer.source.next(1), trainer.source.metrics
    assert metrics["return/player_0"] == 0
    assert metrics["replay/found"] / metrics["replay/tries"] == pytest.approx(0.25 * 0.75**2, abs=0.025)  # 3.4 sigma
    assert (metrics["replay/tries"] - size) / size == pytest.approx(1 - 0.1406, abs=0.035)
    assert (steps["reward"].sum(), len(steps)) == (metrics["replay/found"], 2 * size + 3 * metrics["replay/found"])


@pytest.mark.parametrize("history", [False, True])
def test_the_reason_for_a_random_action_stands_before_it(tiny, history):
    model = sparring.load_policy(f"hf:{tiny()}(mode=reason, max_new_tokens=8, history={str(history).lower()})")
    view, act, asked = sparring.load_game("lock").view(0), model.act, []
    model.act = lambda requests: asked.extend(act(requests)) or asked
    [decision] = Exploring(model, ReplaySettings(tries=1, epsilon=1, reasons=True), 1).act(
        [Request(view=view, agent="player_0")]
    )
    [why] = (each.columns for each in asked)
    assert f"is {decision.action}." in why["messages"][-1]["content"]
    assert 0 < len(why["tokens"]) <= 4
    assert decision.columns["response"] == f"{why['response'].strip()} [{decision.action}]"
    assert tuple(decision.columns["prompt_tokens"]) == tuple(model.prompt_tokens(view))
    assert not history or len(decision.memory.conversation.messages) == 2


SHORT = {"updates": 5, "episodes": 8, "evaluate.every": 0, "steps_every": 1}
OFTEN_TIED = {"game": "lock(length=2)", "replay.tasks": 1, "group_size": 2, "learner.learning_rate": 1e-3}
WITH_A_POOL = OFTEN_TIED | {"game": "tic-tac-toe", "pool.every": 2}


def resumes_exactly(recipe, settings, folder):
    whole = sparring.train(recipe, out=folder / "whole", settings=SHORT | settings)
    with pytest.raises(Interrupted):
        sparring.train(recipe, out=folder / "stopped", settings=SHORT | settings, progress=signal_at(2))
    assert run_contents(sparring.train(resume=folder / "stopped").path) == run_contents(whole.path)
    assert any(row["replay/episodes"] for row in whole.history[4:])
    return whole


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("r3", WITH_A_POOL),
        pytest.param("r3", OFTEN_TIED | {"warm_start": {"teacher": "random", "updates": 1}}, marks=pytest.mark.slow),
        ("rapo", {"game": "lock(length=1)", "replay.tasks": 5, "group_size": 2, "learner.learning_rate": 1e-3}),
        pytest.param("r3", OFTEN_TIED | {"hints": {"demonstrator": "bot:solver"}}, marks=pytest.mark.slow),
        ("a3t", {"game": "lock(length=3)", "replay.capacity": 20}),
        pytest.param("digirl", {"learner.epochs": 2, "replay.capacity": 12}, marks=pytest.mark.slow),
        pytest.param("a3t", {"game": "lock(length=3)", "policy": "network"}, marks=pytest.mark.slow),
    ],
)
def test_a_run_resumes_exactly(tmp_path, recipe, settings):
    resumes_exactly(recipe, settings, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "policy", "settings"),
    [
        ("r3", {"history": True}, OFTEN_TIED),
        (
            "a3t",
            {"mode": "reason", "max_new_tokens": 6},
            {"game": "lock(length=2)", "replay.reasons": True, "episodes": 2},
        ),
    ],
)
def test_a_language_model_replays_its_own_tokens_and_resumes_exactly(tiny, tmp_path, recipe, policy, settings):
    policy = {"kind": "hf", "model": tiny(), "layers": 1, "temperature": 5.0, **policy}
    tables = stored_steps(resumes_exactly(recipe, {"policy": policy, **settings}, tmp_path))
    rows = [row for steps in tables for row in steps.rows()]
    kept = ("prompt_tokens", "tokens", "token_logprobs", "policy_version")
    sampled = [[row[name] for name in kept] for row in rows if not row["replayed"]]
    assert all([row[name] for name in kept] in sampled for row in rows if row["replayed"])


@pytest.mark.slow
def test_a_hard_task_is_also_posed_with_its_latest_failure(tiny, tmp_path):
    policy = {"kind": "hf", "model": tiny(), "layers": 1, "temperature": 50.0}
    settings = OFTEN_TIED | {"policy": policy, "replay.tasks": 4, "replay.reflect_below": 0.25}
    run = resumes_exactly("r3", settings, tmp_path)
    returns, failures, counts = {task: [] for task in "0123"}, {}, []
    for metrics, steps in zip(run.history[1:], stored_steps(run), strict=True):
        episodes = [steps.take(steps["episode"] == number).rows() for number in dict.fromkeys(steps["episode"])]
        reflected = [rows for rows in episodes if rows[0].get("reflected")]
        fresh = [rows for rows in episodes if not (rows[0].get("reflected") or rows[0]["replayed"])]
        hard = [task for task, own in returns.items() if own and np.mean(own) < 0.25]
        for task, rows in zip(np.repeat(hard, 2), reflected, strict=True):
            assert f"its replies:\n{failures[task]}\nFind its mistake" in rows[0]["messages"][-1]["content"]
            assert len(rows[0]["prompt_tokens"]) > len(fresh[0][0]["prompt_tokens"])
        assert len({rows[0]["group"] for rows in episodes}) == 4 + len(hard)
        assert not any(rows[0]["replayed"] for rows in reflected)
        assert metrics["return"] == pytest.approx(np.mean([rows[-1]["reward"] for rows in fresh]))
        assert metrics.get("extra_tokens", 0) == sum(len(row["tokens"]) for rows in reflected for row in rows)
        counts.append(len(hard))
        for rows in fresh:
            returns[rows[0]["task"]].append(rows[-1]["reward"])
            if not rows[-1]["reward"]:
                failures[rows[0]["task"]] = "\n".join(row["response"] for row in rows)
    assert any(0 < count < 4 for count in counts[3:])


@pytest.mark.slow
def test_the_store_and_the_pruning_outlast_a_resume_of_overlapping_rollouts(tiny, tmp_path):
    policy = {"kind": "hf", "model": tiny(), "layers": 1, "temperature": 50.0}
    settings = SHORT | {"policy": policy, "max_staleness": 1, "learner.learning_rate": 1e-3, "replay.success_above": 0}
    with pytest.raises(Interrupted):
        sparring.train("rapo", out=tmp_path, settings=settings, progress=signal_at(2))
    state = Run(tmp_path).checkpoint().read_source_state()
    run = sparring.train(resume=tmp_path)
    assert state["pruning"]["places"] == {"shop": 6}
    assert len({task for steps in stored_steps(run) for task in steps["task"]}) == 10
    assert run.history[4]["replay/stored"] >= run.history[3]["replay/stored"] == len(set(state["replay"]["episode"]))


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "updates", "gain"), [("a3t", 20, 0.3), ("digirl", 10, 0.5)])
def test_it_learns(tmp_path, recipe, updates, gain):
    run = sparring.train(recipe, out=tmp_path, settings={"updates": updates})
    assert run.metrics["score"] > run.history[0]["score"] + gain


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("r3", {"game": "maze"}, "no list of tasks.*replay.tasks"),
        ("r3", {"replay.tasks": 4}, "here each has one"),
        ("r3", {"learner.loss": "reinforce"}, "takes no ratio"),
        ("r3", {"learner.estimator": "r3"}, "success_above is 0, and replay's 0.5"),
        ("r3", {"learner.estimator": "spo-tree"}, "branch off"),
        ("r3", {"replay.tries": 2}, "can only be cloned"),
        ("r3", {"replay.epsilon": 0.1}, "no effect without replay.tries"),
        ("r3", {"replay.reflect_below": 0.2}, "must be a language model"),
        ("rapo", {"replay.reflect_below": 0.2}, "set replay.mode=tied"),
        ("a3t", {"hints": {"demonstrator": "bot:solver"}}, "both play a hard task again"),
        ("r3", {"replay.mod": "all"}, "replay.mode"),
        ("r3", {"exploration": 0.1}, "Only the runner can play with replay"),
        ("rapo", {"resample": 2}, "resample draws new tasks"),
        ("rapo", {"replay.count": 4}, "no fresh episode"),
        ("a3t", {"replay.count": 2}, "no effect in the mode all"),
        ("a3t", {"replay.reasons": True}, "policy.mode=reason"),
        ("a3t", {"policy": "network", "learner": "ppo"}, "for the learner policy-gradient, not ppo"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(tmp_path, recipe, settings, message):
    with pytest.raises(SparringError, match=message):
        sparring.train(recipe, out=tmp_path / "run", settings=settings)
    assert not (tmp_path / "run").exists()


def test_a_store_too_small_for_the_tasks_gets_a_warning(caplog):
    trainer_for(game="shop", episodes=8, replay={"capacity": 40}, learner=CLIPPED)
    assert "All 36 tasks take up to 72" in caplog.text
