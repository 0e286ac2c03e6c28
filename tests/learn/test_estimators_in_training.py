"""What the loop supplies to an estimator is what its name says."""

from itertools import groupby

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import sparring
from sparring import Request, SparringError, Steps, View
from sparring.core import registry
from sparring.learn.algorithms.policy_gradient.learner import PolicyGradient
from sparring.learn.build import build_source
from sparring.learn.config import Config
from sparring.learn.roles import Roles
from sparring.runs import Run
from tests.helpers import ON_THE_MAZE, run_contents

USERS_OWN = ["hae", "blockwise", "staged", "strata"]
IN_OTHER_FILES = ["distill", "adhint", "openclaw", "pi-play", "spae"]
TRAINABLE = [name for name in registry.names("estimator") if name not in [*USERS_OWN, *IN_OTHER_FILES]]


class Parts:
    """The loop without its folder."""

    def __init__(self, game, policy="trainable-table", config=None, **learner):
        self.policy, self.learner = sparring.load_policy(policy), PolicyGradient(**learner)
        settings = {"updates": 10, "episodes": 32, "group_size": 8, **(config or {})}
        config = Config(game="", policy=self.policy, learner=self.learner, **settings)
        self.roles = Roles(config, [sparring.load_game(game)])
        self.source, self.updates = build_source(config, self.roles, {}).source, 0

    def update(self, times=1):
        for _ in range(times):
            self.updates += 1
            with self.policy.learning():
                steps = self.learner.credit(self.source.next(self.updates))
                self.metrics = self.learner.update(steps)
            self.roles.sync(self.updates)
        return steps

    def flat(self):
        return torch.cat([weight.detach().flatten() for weight in self.policy.weights().values()])


@pytest.mark.parametrize("name", [name for name in TRAINABLE if name not in ("ktae", "progress-advantage")])
def test_a_table_learns_the_maze(name):
    parts = Parts("maze(turns=8)", estimator=name, learning_rate=0.15)
    parts.update(12)
    assert sparring.exploit("maze(turns=8)", parts.policy).values["player_0"] > 0.25  # from 0.14


@pytest.mark.parametrize("name", TRAINABLE)
def test_a_language_model_takes_a_step(tiny, name):
    # progress-advantage is only as large as the distance from the reference, so the first step must be a real one.
    learner = {"estimator": name, "entropy_coef": 0.01, "learning_rate": 1e-3}
    parts = Parts("maze(turns=6)", f"hf:{tiny()}(layers=1)", {"episodes": 48, "graph": False}, **learner)
    parts.policy.temperature = 5.0
    assert parts.update(2)["advantage"].any()
    assert parts.metrics["ratio_gap"] < 1e-4 < parts.metrics["grad_norm"]


@pytest.mark.parametrize("name", ["remax", "aapo", "bipace", "vapo", "spo-chain(interval=2, rollouts=1)", "spo-tree"])
def test_a_model_that_writes_takes_a_step(tiny, name):
    policy = f"hf:{tiny()}(mode=reason, max_new_tokens=3)"
    parts = Parts("kuhn", policy, {"episodes": 4, "group_size": 4, "invalid": "random"}, estimator=name)
    parts.update(2)
    assert parts.metrics["ratio_gap"] < 1e-4


@pytest.mark.parametrize("name", [*USERS_OWN, "ktae"])
def test_what_training_cannot_supply_is_said_before_it_starts(tmp_path, name):
    with pytest.raises(SparringError, match=r"learner.markers.\w+=REGEX|must be a language model"):
        sparring.train("maze-table", out=tmp_path / "run", settings={"learner.estimator": name})
    assert not (tmp_path / "run").exists()


def test_the_greedy_return_is_that_of_the_likeliest_actions():
    parts = Parts("stopping", config={"episodes": 400}, estimator="remax", learning_rate=0.3)
    assert not parts.update()["greedy_return"].any()  # a tie goes to the first action, which is to stop at once
    parts.update(15)
    steps = parts.update()
    assert set(steps["greedy_return"]) == {0, 2}  # it now digs to the bottom, with its group's luck
    assert steps["greedy_return"][steps["reward"] == 2].min() == 2


def test_the_reference_still_plays_as_at_the_start():
    parts = Parts("maze", config={"episodes": 240}, estimator="aapo", learning_rate=0.3)
    steps = parts.update(8)
    last = steps.flag("terminated")
    assert steps["reward"][last].mean() > 0.8
    assert steps["ref_return"][last].mean() == pytest.approx(0.2315, abs=0.1)


def test_branch_values_are_means_of_rollouts_from_the_cut():
    steps = Parts("maze(turns=4)", config={"episodes": 8}, estimator="spo-chain(interval=1, rollouts=600)").update()
    starts = {row["observation"]: row["branch_values"][0] for row in steps.rows() if row["turn"] == 0}
    exact = {"You are in row 0, column 0.": 1 / 36, "You are in row 0, column 3.": 1 / 12 + 1 / 18}
    for observation, value in starts.items():
        assert value == pytest.approx(exact.get(observation, 0), abs=0.05)
    steps = Parts("stopping", estimator="spo-chain(interval=1, rollouts=50)").update()
    for _, rows in groupby(steps.rows(), lambda row: row["episode"]):
        rows = list(rows)
        assert sum(r["advantage"] for r in rows) == pytest.approx(rows[-1]["reward"] - rows[0]["branch_values"][0])


@pytest.mark.parametrize("mode", ["choose", "reason"])
def test_a_reply_can_be_made_to_start_with_given_tokens(tiny, mode):
    policy = sparring.load_policy(f"hf:{tiny()}(mode={mode}, max_new_tokens=12, temperature=20)")
    view, start = View(observation="", actions=["go left", "go right", "stop"]), policy._renderer.encode("go")
    replies = {
        d.columns["response"]
        for d in policy.act([Request(view=view, agent="a", seed=s, prefix=start) for s in range(30)])
    }
    assert len(replies) > 1
    assert all(reply.startswith("go") for reply in replies)


def test_branches_repeat_their_parents_up_to_the_fork():
    rows = Parts("leduc", estimator="spo-tree(width=3)").update().rows()
    lines = {(row["group"], row["episode"], row["turn"]): row for row in rows}
    branched = [row for row in rows if row["parent_episode"] is not None]
    for row in branched:
        parent = lines.get((row["group"], row["parent_episode"], row["turn"]))
        assert row["token_mask"] == [row["turn"] >= row["parent_turn"]]
        if row["turn"] <= row["parent_turn"]:
            assert row["observation"] == parent["observation"]
        if row["turn"] < row["parent_turn"]:
            assert (row["action"], row["advantage"]) == (parent["action"], 0)
    assert len({row["episode"] for row in branched if row["parent_turn"] == 1}) == 2 * 32


def test_an_embedding_is_the_models_own_hidden_state(tiny):
    parts = Parts("stopping", f"hf:{tiny('deep-llama')}(layers=2)", estimator="bipace(layer=-2)", learning_rate=0.05)
    for update in (1, 2):  # the layer is a trained one, so the first update changes it
        row = parts.source.next(update).rows()[0]
        output = parts.policy._model.network(torch.tensor([row["prompt_tokens"]]), output_hidden_states=True)
        assert_allclose(row["embedding"], output.hidden_states[-2][0, -1].detach(), atol=1e-5)
        parts.update()


@pytest.mark.parametrize("kind", ["table", "gae", "token-gae"])
def test_the_critic_learns_the_exact_values(tiny, kind):
    policy = "trainable-table" if kind == "table" else f"hf:{tiny()}(layers=1, temperature=1000)"
    estimator = "gae" if kind == "table" else kind
    parts = Parts("stopping", policy, {"episodes": 400, "group_size": 1}, estimator=estimator, critic={"warmup": 99})
    before = parts.flat() if kind != "table" else None
    steps = parts.update(30)
    values = dict(zip(steps["observation"], steps["value"], strict=True))
    assert [values[f"You are on level {x}."] for x in range(4)] == pytest.approx([0.368, 0.92, 1.05, 2], abs=0.1)
    assert before is None or torch.equal(parts.flat(), before)


@pytest.mark.parametrize("model", [False, True])
def test_a_truncated_episode_is_bootstrapped_from_the_state_that_it_reached(tiny, model):
    policy = f"hf:{tiny()}(temperature=9)" if model else "trainable-table"
    rows = Parts("maze", policy, {"max_turns": 5, "episodes": 64}, estimator="gae").update(3).rows()
    values = {row["observation"]: row["value"] for row in rows}
    cut = [row for row in rows if row["truncated"] and row["next_observation"] in values]
    assert any(row["next_value"] for row in cut)
    for row in cut:
        assert row["advantage"] == pytest.approx(values[row["next_observation"]] - row["value"])


def test_progress_runs_from_0_over_the_planned_updates():
    parts = Parts("stopping", estimator="capo(switch=0.2)")
    assert [bool((parts.update()["advantage"] < 0).any()) for _ in range(3)] == [False, False, True]


def test_constant_groups_are_dealt_again_but_do_not_flatter_the_metrics():
    configs = ({"episodes": 80, "resample": n, "graph": False} for n in (0, 60))
    plain, again = (Parts("maze(turns=5)", config=config, estimator="grpo") for config in configs)
    plain.source.next(1)
    again.source.next(1)
    assert plain.source.metrics == again.source.metrics != {}
    plain.update(), again.update()
    assert plain.metrics["groups_without_signal"] > again.metrics["groups_without_signal"] == 0


def test_a_stale_sampler_gets_new_weights_only_now_and_then():
    parts, gaps = Parts("maze", estimator="grpo", loss="ppo-clip", sync_every=3, learning_rate=0.1), []
    for update in range(5):
        uniform = np.allclose([np.exp(row["logprob"]) * len(row["legal"]) for row in parts.update().rows()], 1)
        assert uniform == (update < 3)
        gaps.append(parts.metrics["ratio_gap"] > 1e-9)
    assert gaps == [False, True, True, False, True]


RESUMED = {
    "critic": {"learner.estimator": "vapo", "learner.critic.epochs": 2},
    "stale sampler": {"learner.sync_every": 3, "learner.importance.level": "sequence", "learner.loss": "gspo"},
    "anchor": {"learner.estimator": "capo(estimator=ha-dw, switch=0.6)", "resample": 2},
    "reference": {"learner.estimator": "aapo"},
    "clusters": {"learner.estimator": "a3"},
    "histories": {"learner.estimator": "history-baseline"},
}


@pytest.mark.parametrize("model", [False, True])
@pytest.mark.parametrize("state", RESUMED)
def test_a_resume_is_exact(tiny, tmp_path, state, model):
    settings = RESUMED[state] | {"updates": 4, "episodes": 16, "steps_every": 1, "evaluate.every": 0}
    settings |= {"checkpoint_every": 2, "game": "stopping"} | ({"policy": f"hf:{tiny()}(layers=1)"} if model else {})
    sparring.train("maze-table", out=tmp_path, settings=settings)
    unbroken = run_contents(tmp_path)
    for path in (last := Run(tmp_path).checkpoint().path).iterdir():
        path.unlink()
    last.rmdir()
    sparring.train(resume=tmp_path)
    assert run_contents(tmp_path) == unbroken


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ON_THE_MAZE)
def test_a_recipe_takes_a_step(tiny, tmp_path, recipe):
    settings = {"policy.model": tiny("deep-llama"), "policy.temperature": 5, "updates": 2, "episodes": 32}
    trained = sparring.train(recipe, out=tmp_path, settings=settings | {"learner.critic.warmup": 1})
    assert trained.metrics["grad_norm"] > 0
    assert Steps.read(Run(tmp_path).step_files()[-1])["advantage"].any()


def test_a_users_function_takes_a_step_and_resumes_and_bad_state_is_named(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def last(steps):\n"
        "    return {'advantage': steps['reward']}\n"
        "class Odd:\n"
        "    __call__ = lambda self, steps: last(steps)\n"
        "    state_dict = lambda self: {'seen': {1}}\n"
    )
    settings = {"learner.estimator": f"{tmp_path}/mine.py:last", "updates": 1}
    sparring.train("maze-table", out=tmp_path / "run", settings=settings)
    assert sparring.train(resume=tmp_path / "run", settings={"updates": 2}).metrics["grad_norm"] > 0
    with pytest.raises(SparringError, match="state_dict must be JSON data"):
        sparring.train("maze-table", out=tmp_path / "odd", settings={"learner.estimator": f"{tmp_path}/mine.py:Odd"})
