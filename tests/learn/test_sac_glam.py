"""Soft actor-critic for a language model, and hindsight relabelling."""

from itertools import product

import pytest

import sparring
from sparring import Request, SparringError, Steps
from sparring.games.holdout import hold_out
from sparring.learn.algorithms.online.sac_glam import transitions_of
from tests.helpers import run_contents
from tests.learn.test_distillation import Choice, last_rows

QUICK = {"evaluate.every": 0, "learner.critic_hidden": [16], "learner.critic_warmup": 1, "learner.critic_steps": 2}


def fitted(tiny, out, game, **learner):
    fixed = {"kind": "sac-glam", "entropy_coef": 0.5, "tune_entropy_coef": False, "critic_hidden": [32]}
    steps = {"critic_rate": 0.003, "critic_steps": 5, "gradient_steps": 5, "critic_warmup": 1, "batch_size": 32}
    learner = fixed | steps | {"learning_rate": {"start": 0.01, "end": 0.001}} | learner
    recipe = {"game": game, "policy": f"hf:{tiny()}(layers=1)", "learner": learner, "evaluate": {"every": 0}}
    return sparring.train(recipe | {"updates": 16, "episodes": 16, "steps_every": 0}, out=out).policy


def test_one_decision_ends_at_the_softmax_of_its_rewards(tiny, tmp_path):
    game = Choice((1, 0))
    [chances] = fitted(tiny, tmp_path, game).probabilities([Request(view=game.view("a"), agent="a")])
    assert chances[0] == pytest.approx(0.8808, abs=0.01)


@pytest.mark.slow
def test_the_soft_value_of_the_next_state_is_bootstrapped(tiny, tmp_path):
    """The second dial is worth 0.5 * log(e^2 + 1) = 1.0635, so the first gets sigmoid(0.5 * 1.0635 / 0.5)."""
    lock = sparring.load_game("lock(length=2)")
    policy = fitted(tiny, tmp_path, lock, n_step=1, gamma=0.5, target_rate=0.1, gradient_steps=15)
    first, second = policy.probabilities([Request(view=lock.view(dial), agent="player_0") for dial in (0, 1)])
    assert (first[0], second[1]) == pytest.approx((0.7434, 0.8808), abs=0.01)


@pytest.mark.parametrize(
    ("end", "expected"),
    [
        ({"terminated": True}, [(2, 0.25, 2), (4, 0.25, None), (4, 0.5, None)]),
        (
            {"truncated": True, "next_prompt_tokens": [3], "next_legal": ["a"]},
            [(2, 0.25, 2), (4, 0.25, 3), (4, 0.5, 3)],
        ),
        ({"truncated": True}, [(2, 0.25, 2), (2, 0.5, 2)]),
    ],
)
def test_transitions_span_n_steps_and_bootstrap_a_truncation(end, expected):
    same = {"episode": 0, "legal": ["a", "b"], "action": "b", "terminated": False}
    rows = [same | {"turn": x, "reward": 2**x, "prompt_tokens": [x]} for x in range(3)]
    rows[-1] |= end
    found = [*transitions_of(Steps(rows[::-1]), gamma=0.5, n_step=2)]
    assert [(x.reward, x.discount, x.after and x.after.tokens[0]) for x in found] == expected
    assert [(x.prompt.tokens, x.action) for x in found] == [((x,), 1) for x in range(len(found))]


def test_a_truncated_episode_says_what_would_have_been_legal(tiny, tmp_path):
    settings = QUICK | {"policy.model": tiny(), "policy.layers": 1, "updates": 1, "episodes": 2, "hindsight": False}
    rows = last_rows(sparring.train("sac-glam", out=tmp_path, settings=settings | {"max_turns": 2}))
    assert [len(x.after.legal) for x in transitions_of(Steps(rows), 1, 3)] == [4] * 4


@pytest.mark.slow
def test_the_recipe_relabels_prompts_and_resumes_exactly(tiny, tmp_path):
    settings = QUICK | {"policy.model": tiny(), "policy.layers": 1, "episodes": 3, "checkpoint_every": 2}
    settings |= {"learner.n_step": 1, "learner.batch_size": 4, "learner.buffer": 30}
    whole = sparring.train("sac-glam", out=tmp_path / "whole", settings=settings | {"updates": 3})
    assert whole.metrics["grad_norm"] > 0
    assert whole.metrics["entropy_coef"] != whole.history[-2]["entropy_coef"]
    copies = [row for row in last_rows(whole) if row["relabelled"]]
    assert copies
    for row in copies:
        assert row["observation"] in whole.policy.chat.renderer.tokenizer.decode(row["prompt_tokens"])
    sparring.train("sac-glam", out=tmp_path / "part", settings=settings | {"updates": 2})
    assert run_contents(sparring.train(resume=tmp_path / "part", settings={"updates": 3}).path) == run_contents(
        whole.path
    )


def test_three_purchases_in_four_meet_a_training_wish_and_the_rest_a_test_wish():
    train, test = (sparring.load_game(f"shop(split={split})") for split in ("train", "test"))
    purchases = [()]
    for _ in range(3):
        states = [(picks, train.start(0)) for picks in purchases]
        for picks, state in states:
            for pick in picks:
                state.step({"player_0": pick})
        purchases = [(*picks, action) for picks, state in states for action in state.view("player_0").actions]
    assert sorted(len(train.achieved(0, x)) for x in purchases) == [0] * 12 + [1] * 36
    for picks, game in product(purchases, (train, test)):
        for seed in game.achieved(0, picks):
            state = game.start(seed)
            assert [state.step({"player_0": pick}).rewards for pick in picks][-1] == {"player_0": 1}
    assert not train.achieved(0, ["kitchen", "cup"])


@pytest.mark.parametrize(("share", "wishes"), [(0, 36), (0.1, 32)])
def test_every_copy_earns_the_full_reward_and_none_is_of_a_held_out_wish(tmp_path, share, wishes):
    settings = {"updates": 1, "episodes": 480, "learner.warmup": 10**6, "evaluate": {"every": 0, "hold_out": share}}
    run = sparring.train("shop-hindsight", out=tmp_path, settings=settings)
    rows, shop = last_rows(run), sparring.load_game("shop")
    played = {(row["episode"], row["turn"]): row for row in rows if not row["relabelled"]}
    copies = [row for row in rows if row["relabelled"]]
    assert len(copies) / len(played) == pytest.approx(wishes / 48, abs=0.07)
    assert run.metrics["return"] == pytest.approx(sum(row["reward"] for row in played.values()) / 480)
    for row in copies:
        assert (row["action"], row["reward"]) == (played[-1 - row["episode"], row["turn"]]["action"], row["turn"] == 2)
    first = {row["observation"]: row["features"] for row in copies if row["turn"] == 0}
    views = [shop.start(task).view("player_0") for task in (hold_out(shop, share).train if share else range(36))]
    assert len(first) == wishes
    assert first == {view.observation: [*view.features] for view in views}


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("shop-hindsight", {"game": "lock"}, "lock does not say"),
        ("shop-hindsight", {"learner": "ppo"}, "the learner ppo cannot learn from them"),
        ("maze-table", {"game": "shop", "hindsight": True}, "policy-gradient cannot learn from them"),
        ("shop-hindsight", {"learner": "sac-glam"}, "For a network, use sac"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, recipe, settings, message):
    with pytest.raises(SparringError, match=message):
        sparring.train(recipe, out=tmp_path / "run", settings=settings)
    assert not (tmp_path / "run").exists()
