"""Hinted rollouts: who gets how much help, what their rows hold, and what is learnt from them."""

import json
from collections import Counter
from itertools import groupby
from math import log

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM, AutoTokenizer

import sparring
from sparring import Decision, Request, SparringError
from sparring.games.tasks.task import Task
from sparring.learn.build import build_source
from sparring.learn.config import Config
from sparring.learn.roles import Roles
from sparring.learn.sources import hints
from sparring.learn.sources.hinted_play import play_hinted
from sparring.learn.sources.rollouts import RolloutPlan
from sparring.play.config import EpisodeSpec, RolloutConfig
from sparring.policies import hinted
from sparring.runs import Run
from tests.helpers import run_contents

COMBINATION = [{"l": "left", "r": "right"}[letter] for letter in "lrrlrllrrllr"]
SUMS = "sparring.recipes.running_total:RunningTotal"
SOLUTION = "The answer is that you should go left and then stop."


class Loop:
    """A run's parts, without its folder."""

    def __init__(self, game, policy="trainable-table", episodes=8, learner=None, more=None, **settings):
        self.policy = sparring.load_policy(policy, game)
        recipe = {"policy": self.policy, "learner": learner or {"estimator": "grpo"}, "group_size": 8, **(more or {})}
        config = Config(game="", episodes=episodes, hints={"demonstrator": "bot:solver"} | settings, **recipe)
        self.roles = Roles(config, [sparring.load_game(game)])
        self.source, self.learner = build_source(config, self.roles, {}).source, self.roles.trained[0].learner

    def groups(self):
        """Each group's episodes, as lists of rows."""
        rows = self.source.next(1).rows()
        by_group = groupby(rows, lambda row: row["group"])
        return [[[*own] for _, own in groupby(group, lambda row: row["episode"])] for _, group in by_group]

    def update(self):
        with self.policy.learning():
            steps = self.learner.credit(self.source.next(1))
            return steps, self.learner.update(steps)

    def lean(self, dial, logit):
        self.policy.assign("player_0", f"You are at dial {dial + 1}.", COMBINATION[dial], logit)


def won(episode):
    return episode[-1]["reward"] == 1


def task(*solutions, **settings):
    rows = [{"prompt": f"Question {number}?", "solution": solution} for number, solution in enumerate(solutions)]
    return Task(data=rows, reward=lambda reply: 0.0, **settings)


def logprobs_after(folder, prompt, tokens):
    """By Transformers alone."""
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([[*prompt, *tokens]])).logits[0]
    return logits[len(prompt) - 1 : -1].log_softmax(-1)[range(len(tokens)), tokens].tolist()


def test_seven_forced_moves_of_ten_bring_a_success_to_four_groups_in_ten():
    loop = Loop("lock(length=10)", episodes=8 * 300)
    groups = loop.groups()
    assert np.mean([any(map(won, group)) for group in groups]) == pytest.approx(0.416, abs=0.085)  # 3 std
    assert loop.source.metrics["return/player_0"] == np.mean([won(x) for group in groups for x in group[:4]]) < 0.01
    assert loop.source.metrics["hints/return"] == np.mean([won(x) for group in groups for x in group[4:]])


def test_the_harder_a_group_finds_its_task_the_longer_its_prefix():
    loop = Loop("lock(length=10)", episodes=8 * 100, w_max=0.8)
    for dial in range(10):
        loop.lean(dial, log(14))
    lengths = set()
    for group in loop.groups():
        lengths.add(length := 2 * sum(not won(episode) for episode in group[:4]))  # 0.8 * 10 / 4
        for place, episode in enumerate(group):
            own = length if place >= 4 else 0
            assert [row["forced"] for row in episode] == [1] * own + [0] * (len(episode) - own)
            assert {row["hinted"] for row in episode} == {own > 0}
            assert [row["action"] for row in episode[:own]] == COMBINATION[:own]
            assert_allclose([row["logprob"] for row in episode[:own]], log(14 / 15))
    assert lengths == {0, 2, 4, 6, 8}


def test_noise_spreads_the_lengths_and_less_than_a_move_is_no_hint():
    groups = Loop("lock(length=10)", episodes=8 * 40, w_min=0.2, w_max=0.2, noise=0.2).groups()
    found = {(sum(row["forced"] for row in group[-1]), group[-1][0]["hinted"]) for group in groups}
    assert found == {(0, False), (1, True), (2, True), (3, True)}


def test_without_a_prefix_adhint_is_grpo(tmp_path):
    short = {"game": "lock(length=3)", "updates": 3, "graph": False, "evaluate.every": 0}
    plain = sparring.train("adhint", out=tmp_path / "a", settings=short | {"hints": None, "learner.estimator": "grpo"})
    unhinted = sparring.train("adhint", out=tmp_path / "b", settings=short | {"hints.w_max": 0})
    assert run_contents(plain.path)["weights"] == run_contents(unhinted.path)["weights"]


def test_a_prefix_ends_where_the_episode_leaves_the_demonstration():
    def first_free(view):
        return view.actions[0]

    against = {"roles": {"player_1": {"policy": "random"}}}
    loop = Loop("tic-tac-toe", episodes=64, more=against, demonstrator=first_free, w_min=1, w_max=1, hard_below=-2)
    firsts, seconds = Counter(), Counter()
    for group in loop.groups():
        own = [[row for row in episode if row["agent"] == "player_0"] for episode in group[4:]]
        firsts.update(rows[0]["forced"] for rows in own)
        seconds.update(rows[1]["forced"] for rows in own)
        assert len({rows[1]["observation"] for rows in own if rows[1]["forced"]}) <= 1
    assert firsts == {1: 32}
    assert seconds[0] > seconds[1] > 0


@pytest.mark.parametrize(("probes", "probed", "length"), [(5, [5, 8, 7, 6], 6), (2, [5, 8], 6), (1, [5], 6)])
def test_a_player_that_needs_six_moves_of_ten_is_shown_six(monkeypatch, probes, probed, length):
    def spy(tries, *rest):
        played.extend([len(own["player_0"].moves) for _, own in tries])
        return play_hinted(tries, *rest)

    played, loop = [], Loop("lock(length=10)", mode="text", probes=probes)
    monkeypatch.setattr(hinted, "HEEDED", 1.0)
    monkeypatch.setattr(hints, "play_hinted", spy)
    for dial in range(10):
        loop.lean(dial, 50 if dial >= 6 else -50)
    [group] = loop.groups()
    assert played == [*np.repeat(probed, 2), *[length] * 8]
    assert [won(episode) and episode[0]["hinted"] for episode in group] == [True] * 8
    decisions = 2 * 6 + (len(played) - 2) * 10  # the first probe fails at the sixth dial
    metrics = {"return/player_0": 0, "hints/return": 1, "hints/share": 0.6, "hints/extra_decisions": decisions}
    assert loop.source.metrics.items() >= metrics.items()


def test_only_a_group_that_all_failed_gets_a_plan():
    loop = Loop("lock(length=4)", episodes=8 * 30, mode="text")
    groups = loop.groups()
    kept = [group for group in groups if group[0][0]["episode"] < 8 * 30]
    assert 0 < len(kept) < 30
    assert all(any(map(won, group)) and not group[0][0]["hinted"] for group in kept)
    assert loop.source.metrics["return/player_0"] == sum(won(x) for group in kept for x in group) / (8 * 30)
    guided = [row["logprob"] for group in groups for episode in group for row in episode if row["hinted"]]
    assert set(np.exp(guided).round(9)) == {0.95, 0.05, 0.5}


def test_guidance_removes_noise_and_does_not_enlarge_the_gradient(monkeypatch):
    learner = {"estimator": "grpo", "loss": "ppo-clip(clip_low=1, clip_high=9)", "optimizer": "sgd", "learning_rate": 1}
    loop = Loop("lock(length=1)", learner=learner, mode="text")
    loop.lean(0, log(1 / 99))
    monkeypatch.setattr(hinted, "HEEDED", 49 / 99)  # from 0.01 to 0.5
    steps = loop.source.next(1)
    pair = steps.take(np.array([steps["reward"].argmax(), steps["reward"].argmin()]))
    assert_allclose(np.exp(pair["logprob"]), 0.5)
    assert loop.learner.update(pair.with_columns({"advantage": [0.5, -0.5]}))["ratio_gap"] == pytest.approx(0.98)
    [[good, bad]] = loop.policy.probabilities([Request(view=sparring.load_game("lock").view(0), agent="player_0")])
    assert (log(good / bad) - log(1 / 99)) / 2 == pytest.approx(0.0099, abs=1e-6)  # the other logit falls as far


def test_a_failed_demonstration_is_not_used(caplog):
    groups = Loop("lock", demonstrator=lambda view: "left", w_min=0.7).groups()
    assert not any(row["hinted"] or row["forced"] for episode in groups[0] for row in episode)
    assert "none got a hint" in caplog.text


def test_what_a_demonstrator_costs_is_logged():
    class Paid:
        def act(self, requests):
            return [Decision("left", columns={"cost": 0.25}) for _ in requests]

    loop = Loop("lock(length=2)", episodes=16, demonstrator=Paid(), w_min=0.5)
    loop.groups()
    assert loop.source.metrics["cost"] == 2 * 2 * 0.25


@pytest.mark.parametrize(("game", "policy"), [("lock", "network"), ("two-modes", "network"), ("lock", "hf")])
def test_forced_moves_start_at_a_ratio_of_one(tiny, game, policy):
    settings = {"demonstrator": "bot:either", "hard_below": -9} if game == "two-modes" else {}
    loop = Loop(game, f"hf:{tiny()}(layers=1)" if policy == "hf" else policy, w_min=1, w_max=1, **settings)
    steps, metrics = loop.update()
    assert steps["forced"].any()
    assert metrics["ratio_gap"] < 1e-4


def test_a_table_gets_its_prefix_beside_a_language_model(tiny):
    against = {"roles": {"player_1": {"policy": f"hf:{tiny()}"}}}
    loop = Loop("kuhn", more=against, demonstrator="random", w_min=1, w_max=1, hard_below=-9)
    steps = loop.source.next(1)
    assert_allclose(steps["logprob"][steps["forced"] > 0][:4], [log(0.5)] * 4)


@pytest.mark.parametrize("solution", [SOLUTION, [SOLUTION], [{"role": "assistant", "content": SOLUTION}]], ids=str)
def test_a_reply_begins_with_a_share_of_the_rows_solution(tiny, solution):
    policy = f"hf:{tiny()}(layers=1, max_new_tokens=40)"
    settings = {"demonstrator": "field:solution", "w_min": 0.5, "w_max": 0.5}
    loop = Loop(task(solution, None), policy, 4, {"estimator": "adhint"}, {"group_size": 2}, **settings)
    steps, metrics = loop.update()
    [row] = [row for row in steps.rows() if row["hinted"]]
    [plain] = [other for other in steps.rows() if other["group"] == row["group"] and not other["hinted"]]
    whole = AutoTokenizer.from_pretrained(tiny()).encode(SOLUTION, add_special_tokens=False)
    assert row["tokens"][: row["forced"]] == whole[: (len(whole) + 1) // 2]  # with its end token
    assert row["prompt_tokens"] == plain["prompt_tokens"]
    assert_allclose(row["token_logprobs"], logprobs_after(tiny(), row["prompt_tokens"], row["tokens"]), atol=1e-4)
    assert metrics["ratio_gap"] < 1e-4


def test_a_row_keeps_the_plain_prompt_and_the_probabilities_under_the_plan(tiny):
    policy, tokenizer = f"hf:{tiny()}(layers=1, max_new_tokens=4)", AutoTokenizer.from_pretrained(tiny())
    settings = {"demonstrator": "field:solution", "mode": "text", "prompt": "Try {plan}!", "tries": 1}
    loop = Loop(task(["this", "that"]), policy, 2, more={"group_size": 2}, **settings)
    row = loop.source.next(1).rows()[0]

    def prompt(text):
        written = tokenizer.apply_chat_template([{"role": "user", "content": text}], None, add_generation_prompt=True)
        return written["input_ids"]

    assert row["prompt_tokens"] == prompt("Question 0?")
    assert "Try" not in json.dumps([row["messages"], row["observation"]])
    expected = logprobs_after(tiny(), prompt("Question 0?\n\nTry this\nthat!"), row["tokens"])
    assert_allclose(row["token_logprobs"], expected, atol=1e-4)


def with_hint(game, policy, hint, **rules):
    spec = EpisodeSpec(sparring.load_game(game), {"player_0": ("policy", policy)}, 0, 0, 0)
    [episode] = play_hinted([(spec, {"player_0": hint})], RolloutPlan(1, [], RolloutConfig(**rules), False), [])
    return episode.columns


def test_a_conversation_is_told_once_and_its_hidden_twin_never(tiny):
    policy, tokenizer = sparring.load_policy(f"hf:{tiny()}(max_new_tokens=3)"), AutoTokenizer.from_pretrained(tiny())
    shown, hidden = (
        with_hint(SUMS, policy, hinted.Hint(text="Think!", hidden=hide), retries=2) for hide in (False, True)
    )
    assert len(shown) > 1
    for told, plain in zip(shown, hidden, strict=True):
        assert (told["tokens"], told["token_logprobs"]) == (plain["tokens"], plain["token_logprobs"])
        before, after = tokenizer.decode(told["prompt_tokens"]).split("\n\nThink!")
        assert tokenizer.decode(plain["prompt_tokens"]) == before + after


def test_a_model_without_a_history_is_shown_the_moves_that_are_left():
    class Reader:
        def prompt_tokens(self, view, memory=None):
            return []

        def act(self, requests):
            seen.append(requests[0].view.observation)
            return [Decision(COMBINATION[len(seen) - 1])]

    seen = []
    with_hint("lock(length=3)", Reader(), hinted.Hint(moves=[*map(hinted.Move, COMBINATION[:2])], text="<{plan}>"))
    assert seen == ["You are at dial 1.\n\n<left\nright>", "You are at dial 2.\n\n<right>", "You are at dial 3."]


@pytest.mark.parametrize("recipe", ["adhint", "actguide"])
@pytest.mark.parametrize(
    "policy", ["trainable-table", *(pytest.param(x, marks=pytest.mark.slow) for x in ("network", "hf"))]
)
def test_a_resumed_run_is_the_unbroken_one(tmp_path, tiny, recipe, policy):
    policy = f"hf:{tiny()}(layers=1)" if policy == "hf" else policy
    settings = {"game": "lock(length=8)", "policy": policy, "episodes": 16, "steps_every": 1, "evaluate.every": 0}
    settings |= {"learner.learning_rate": 0.01}
    whole = sparring.train(recipe, out=tmp_path / "whole", settings=settings | {"updates": 4, "checkpoint_every": 2})
    sparring.train(recipe, out=tmp_path / "parts", settings=settings | {"updates": 2, "checkpoint_every": 2})
    parts = sparring.train(resume=tmp_path / "parts", settings={"updates": 4})
    assert run_contents(parts.path) == run_contents(whole.path)
    assert all(row["hints/episodes"] for row in Run(parts.path).metrics()[1:])


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["adhint", "actguide"])
def test_a_table_opens_the_lock_without_help(tmp_path, recipe):
    run = sparring.train(recipe, out=tmp_path, settings={"updates": 25})
    assert sparring.exploit("lock(length=12)", str(run.path)).values["player_0"] > 0.5  # from 1 in 4,096


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hints": None}, "needs hinted rollouts"),
        ({"hints.probes": 3}, "hints.probes has no effect in the mode prefix"),
        ({"hints.w_min": 0.9}, "cannot be above"),
        ({"hints.wmax": 1}, "Did you mean 'hints.w_max'"),
        ({"hints.mode": "text", "hints.prompt": "Go."}, "needs {plan}"),
        ({"hints.demonstrator": "field:solution"}, "lock has no rows"),
        ({"hints.demonstrator": "field:solutoin", "game": task("a")}, "Did you mean 'solution'"),
        ({"hints.demonstrator": "field:solution", "game": task("")}, "'solution' is empty"),
        ({"game": task("a", group_reward=lambda reply: [0] * len(reply))}, "scores a group as a whole"),
        ({"game": "kuhn"}, "they are rivals"),
        ({"game": task("a", agent=lambda client: "")}, "An outside agent"),
        ({"resample": 1}, "Set resample=0"),
        ({"group_size": 1, "learner.estimator": "reinforce"}, "half of each group"),
        ({"learner.estimator": "spo-tree"}, "branches off"),
        ({"graph": True}, "Only the runner can play with hints"),
        ({"game": "two-modes", "policy": "network", "hints.mode": "text"}, "Set hints.mode=prefix"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(tmp_path, settings, message):
    with pytest.raises(SparringError, match=message):
        sparring.train("adhint", out=tmp_path / "run", settings=settings)
    assert not (tmp_path / "run").exists()
