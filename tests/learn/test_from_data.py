"""Cloning, inverse soft Q and ShiQ, on tables and tiny language models."""

import json
from itertools import product

import numpy as np
import pytest
import torch
from scipy.special import logsumexp

import sparring
from sparring import SparringError, Steps
from sparring.core import registry
from sparring.games import load_game
from sparring.games.logged import LoggedGame
from sparring.learn.algorithms.base import LearnerContext
from sparring.learn.algorithms.common.demonstrations import teacher_forced
from sparring.learn.config import configure
from sparring.learn.sources.dataset import Data
from sparring.policies import load_policy
from sparring.policies.wrappers import Taught
from tests.helpers import FROM_DATA, Script
from tests.networks.toys import Arms, assert_resumes_exactly

TREE = {"aa": (0.0, 1.0), "ab": (0.0, -0.5), "ba": (0.3, 0.0), "bb": (0.3, 0.4)}
SETTLING = {"learning_rate": {"start": 0.3, "end": 0.002}, "gradient_steps": 20}


def tree_rows():
    return [
        {"episode": path, "observation": f"after {path[:turn]}", "legal": ["a", "b"], "action": path[turn], "reward": r}
        for path, rewards in TREE.items()
        for turn, r in enumerate(rewards)
    ]


def train(path, learner, data, policy="trainable-table", updates=8, **settings):
    recipe = {"policy": policy, "learner": learner, "data": {"path": data}, "updates": updates, **settings}
    return sparring.train({"evaluate": {"every": 0}} | recipe, out=path, force=True)


def logits(table, observation):
    return np.array([table._logits.get(("player_0", observation, move)) for move in "ab"])


def model(tiny, **settings):
    policy = load_policy({"kind": "hf", "model": tiny(), "layers": 1, "max_new_tokens": 40, **settings})
    policy.start_training(0)
    for weight in policy.weights().values():  # an adapter that has been trained before
        weight.data.normal_(0, 0.1, generator=torch.Generator().manual_seed(1))
    return policy


def ready(learner, policy, steps, game=None):
    learner = registry.build("learner", learner)
    learner.attach(policy, LearnerContext([load_game(game) if game else LoggedGame(steps)], [], 0, steps))
    return learner


def gradient(learner, count):
    loss, weights = learner.backward(np.arange(count))["loss"], learner.policy.weights().values()
    found = torch.cat([weight.grad.flatten() for weight in weights])
    for weight in weights:
        weight.grad = None
    return loss, found


def sequences(steps):
    return sorted((row["prompt_tokens"], row["tokens"]) for row in steps.rows())


def test_shiq_finds_the_soft_optimum_of_a_tree_from_the_policy_that_it_starts_with(tmp_path):
    lopsided = tree_rows() + [row | {"episode": "again"} for row in tree_rows()[-2:]]
    start = train(tmp_path / "start", {"kind": "clone", **SETTLING}, lopsided, updates=4)
    chances = {o: np.exp((x := logits(start.policy, f"after {o}")) - logsumexp(x)) for o in ("", "a", "b")}
    assert np.array([*chances.values()])[:, 0] == pytest.approx([2 / 5, 1 / 2, 1 / 3], abs=0.005)

    found = train(tmp_path / "run", {"kind": "shiq", "kl_coef": 0.5, **SETTLING}, tree_rows(), str(start.path)).policy
    tilted = np.array([1, 1, 1, 2]) / 5 * np.exp([sum(rewards) / 0.5 for rewards in TREE.values()])
    now = {o: (x := logits(found, f"after {o}")) - logsumexp(x) for o in chances}
    paths = [now[""][i] + now["ab"[i]][j] for i, j in product(range(2), repeat=2)]
    assert np.exp(paths) == pytest.approx(tilted / tilted.sum(), abs=0.005)
    shift = logsumexp(logits(found, "after ")) - logsumexp(logits(start.policy, "after "))
    assert shift == pytest.approx(np.log(tilted.sum()), abs=0.01)


@pytest.mark.parametrize(
    ("ends", "value"),
    [({"terminated": True, "truncated": True}, 1.0), ({"truncated": True}, 2.0)],
)
@pytest.mark.parametrize(
    "learner", [{"kind": "shiq", "kl_coef": 1.0}, {"kind": "inverse-soft-q", "penalty_coef": 1.0}], ids=str
)
def test_only_truncation_is_bootstrapped(tmp_path, learner, ends, value):
    """Two moves alike pay 1. For ShiQ V = 1 + gamma * V'. No implied reward is left where v = log 2 + gamma * v'."""
    state = {"observation": "s", "legal": ["a", "b"], "next_observation": "s", "next_legal": ["a", "b"]}
    rows = [{"episode": move, "action": move, "reward": 1.0, **state, **ends} for move in "ab"]
    v = logsumexp(logits(train(tmp_path, learner | SETTLING | {"gamma": 0.5}, rows, updates=5).policy, "s"))
    assert (v - np.log(2) if learner["kind"] == "shiq" else v / np.log(2)) == pytest.approx(value, abs=0.02)


def test_the_losses_of_a_table_by_hand():
    """Only `s` has logits, 1 and 0. The last row is truncated with no sequel, so it only lends its value."""
    rows = [("s", "a", 1.0), ("t", "b", 2.0), ("s", "b", 9.0)]
    rows = [{"episode": 0, "observation": o, "legal": ["a", "b"], "action": a, "reward": r} for o, a, r in rows]
    steps, table = Steps(rows).with_columns({"truncated": [False, False, True]}), load_policy("trainable-table")
    shiq = ready("shiq(kl_coef=2, gamma=0.5)", table, steps)
    assert shiq.backward(np.arange(1))["loss"] == pytest.approx(((1 + 0.5 * 2) ** 2 + 2**2) / 2)
    table._logits.blocks[0][0], s, t = 1.0, np.log(np.e + 1), np.log(2)
    second = 2 + 0.5 * 2 * (s - t)
    assert shiq.backward(np.arange(1))["loss"] == pytest.approx(((1 - 2 * 1 + 0.5 * second) ** 2 + second**2) / 2)
    inverse, implied = (
        ready("inverse-soft-q(penalty_coef=3, gamma=0.5)", table, steps),
        np.array([1 - 0.5 * t, -0.5 * s]),
    )
    assert inverse.backward(np.arange(1))["loss"] == pytest.approx((s - 1 + t + s + 3 * implied @ implied) / 3)


def plain_scores(policy, row):
    """By a stock forward pass, for each token at which there is a choice: its logit, and the logsumexp."""
    tokens, found = row["tokens"], []
    with torch.no_grad():
        outputs = policy._model.network(torch.tensor([row["prompt_tokens"] + tokens])).logits[0].double().numpy()
    moves = [[*policy._renderer.encode(move), 1] for move in row["legal"]] if policy.mode == "choose" else []
    for t, at in enumerate(outputs[len(row["prompt_tokens"]) - 1 : -1]):
        options = list({move[t] for move in moves if move[:t] == tokens[:t]}) or range(len(at))
        found += [(at[tokens[t]], logsumexp(at[options]))] if len(options) > 1 else []
    return found


@pytest.mark.parametrize("mode", ["choose", "reason"])
def test_a_model_gives_the_formulas_on_either_path_and_with_any_budget(tiny, mode):
    policy, steps = model(tiny, mode=mode), sparring.play("maze", "bot:solver", episodes=1, seed=1).steps
    taught = sparring.play("maze", Taught(load_policy("bot:solver", load_game("maze")), policy), episodes=1, seed=1)
    logit, v = np.array([pair for row in taught.steps.rows() for pair in plain_scores(policy, row)]).T
    metrics = ready("inverse-soft-q(penalty_coef=0.3)", policy, steps).backward(np.arange(1))
    assert metrics["implied_reward"] * len(v) == pytest.approx(v[0] + (logit - v).sum(), abs=1e-3)
    assert metrics["loss"] == pytest.approx(np.mean(v - logit + 0.3 * (logit - np.append(v[1:], 0)) ** 2), rel=1e-4)

    policy = model(tiny, mode=mode)
    loss, cloned = gradient(ready("clone", policy, steps), len(steps))
    assert loss == pytest.approx(np.mean(v - logit), rel=1e-4)
    assert gradient(ready("inverse-soft-q(penalty_coef=0)", policy, steps), 1)[1] == pytest.approx(cloned, abs=1e-5)
    unpaid = steps.with_columns({"reward": np.zeros(len(steps))})
    assert gradient(ready("shiq", policy, unpaid), 1)[0] == pytest.approx(0, abs=1e-12)

    cut = sparring.play("maze", "random", episodes=2, max_turns=2).steps.with_columns({"reward": [1.0, 2, 0, -1]})
    paths = [model(tiny, mode=mode, **x) for x in ({"token_budget": 9999}, {"token_budget": 1}, {"tuned": False})]
    for name in ("shiq(gamma=0.9)", "inverse-soft-q"):
        (loss, whole), *others = (gradient(ready(name, path, cut), 2) for path in paths)
        for other, split in others:
            assert other == pytest.approx(loss, rel=1e-4)
            assert (split - whole).norm() < 1e-4 * whole.norm()


def test_a_forced_action_passes_its_reward_back(tiny):
    rows = [("s", ["a", "b"], 1.0), ("t", ["a"], 2.0), ("t", ["a"], 7.0), ("s", ["a", "b"], 0.5)]
    rows = [{"observation": o, "legal": x, "action": "a", "reward": r, "view": '{"rules": ""}'} for o, x, r in rows]
    steps = Steps([row | {"episode": index // 2} for index, row in enumerate(rows)])
    assert ready("shiq", model(tiny), steps).backward(np.arange(2))["loss"] == pytest.approx((3**2 + 0.5**2) / 2)


@pytest.mark.parametrize(
    ("game", "teacher", "settings", "suffix"),
    [
        ("kuhn", "random", {"history": True}, "csv"),
        ("maze", "bot:solver", {"mode": "reason", "template_args": {"thinking": True}}, "parquet"),
        ("phantom(people=12)", "bot:solver", {}, "csv"),
        ("support-desk", "bot:solver", {}, "jsonl"),
    ],
)
def test_a_bots_rows_get_the_prompts_of_play(tiny, tmp_path, game, teacher, settings, suffix):
    game, policy, path = load_game(game), model(tiny, **settings), tmp_path / f"shown.{suffix}"
    policy._chat.limit = np.inf  # the tiny tokenizer needs thousands of tokens for a desk's tools
    how = {"episodes": 2, "max_turns": 3}
    sparring.play(game, teacher, out=path, **how)
    played = sparring.play(game, Taught(load_policy(teacher, game), policy), **how).steps
    played = played.take(played["agent"] != "user")
    data, _ = Data(configure({"data": str(path)}, {}, ""), [game]).split([game], [*set(played["agent"])])
    own = teacher_forced(policy, data, [game])
    assert sequences(own.take(~own.flag("blank"))) == sequences(played)


def test_a_conversation_survives_the_loss_of_its_invalid_rows(tiny):
    game, policy = load_game("phantom(people=12)"), model(tiny)
    clean = sparring.play(game, Script("a", "b"), episodes=1, max_turns=1).steps
    retried = sparring.play(game, Script(None, "a"), episodes=1, max_turns=2, retries=1).steps
    assert retried.flag("invalid").tolist() == [True, False]
    assert sequences(teacher_forced(policy, retried.take([1]), [game])) == sequences(
        teacher_forced(policy, clean, [game])
    )


def test_the_state_after_a_truncated_conversation_is_the_next_prompt(tiny):
    game, policy = load_game("phantom(people=12)"), model(tiny)
    cut = sparring.play(game, "bot:solver", episodes=1, max_turns=1).steps
    whole = sparring.play(game, Taught(load_policy("bot:solver", game), policy), episodes=1).steps
    assert teacher_forced(policy, cut, [game]).rows()[1]["prompt_tokens"] == whole.rows()[1]["prompt_tokens"]


def test_bare_observations_get_their_rules_and_actions_from_the_game(tiny):
    policy, game = model(tiny), load_game("kuhn")
    played = sparring.play(game, policy, episodes=4).steps
    bare = Steps(played.arrow.select(["episode", "agent", "observation", "action", "reward"]))
    assert sequences(teacher_forced(policy, bare, [game])) == sequences(played)


@pytest.mark.parametrize("dropped", [(), ("view",)], ids=["in view", "as logged"])
def test_sampled_ids_are_kept_even_where_the_reply_was_invalid(tiny, dropped):
    policy = model(tiny, mode="reason", history=True)
    played = sparring.play("kuhn", policy, episodes=4, retries=1).steps
    assert any(list(policy._renderer.encode(row["response"])) != row["tokens"][:-1] for row in played.rows())
    own = teacher_forced(policy, played.without(*dropped), [LoggedGame(played)])
    assert (sequences(own), own.flag("blank").any()) == (sequences(played), False)


def test_reasoning_is_imitated_only_by_a_model_that_writes(tiny):
    played = sparring.play("maze", Script("down"), episodes=1, max_turns=1).steps.without("truncated", "terminated")
    played = played.with_columns({"response": ["Hm. [down]"], "prompt_tokens": [[5]], "tokens": [[6]]})
    for mode, text in (("reason", "Hm. [down]"), ("choose", "down")):
        [row] = teacher_forced(policy := model(tiny, mode=mode), played, [load_game("maze")]).rows()
        assert policy._renderer.tokenizer.decode(row["tokens"]) == f"{text}<|end|>"


def test_a_forfeit_that_the_model_cannot_make_is_not_blamed_on_earlier_actions(tiny):
    played = sparring.play("maze", Script("down", "fly"), episodes=1).steps.with_columns({"reward": [0.5, -9.0]})
    assert ready("shiq", model(tiny), played).backward(np.arange(1))["loss"] == pytest.approx(0.5**2)
    assert len(ready("clone", model(tiny), played)._data.sizes) == 1


def chat_log(path):
    def tool(name, key):
        schema = {"type": "object", "properties": {key: {"type": "string"}}}
        return {"type": "function", "function": {"name": name, "description": "Looks.", "parameters": schema}}

    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": '{\n"who": "Ann"}'}}
    with_tools = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Where is Ann?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "Rome", "tool_call_id": "1"},
        {"role": "assistant", "content": "In Rome."},
    ]
    plain = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    records = [{"messages": with_tools, "tools": [tool("find", "who"), tool("map", "where")]}, {"messages": plain}]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def test_a_chat_log_with_tools_needs_no_game_and_no_rewards(tiny, tmp_path):
    policy, path = model(tiny), chat_log(tmp_path / "chats.jsonl")
    steps = Data(configure({"data": path}, {}, ""), []).steps
    rows = teacher_forced(policy, steps, [LoggedGame(steps)]).rows()
    texts = [policy._renderer.tokenizer.decode(row["prompt_tokens"] + row["tokens"]) for row in rows]
    assert texts[1:] == [
        "<|start|>system\nBe brief.\nTools:\nfind(who?: string) Looks.\nmap(where?: string) Looks.\n"
        'To use a tool, reply with nothing but the call: find(who="...")<|end|>\n<|start|>user\nWhere is Ann?<|end|>\n'
        '<|start|>assistant\nfind(who="Ann")<|end|>\n<|start|>user\nResult: Rome<|end|>\n'
        "<|start|>assistant\nIn Rome.<|end|>",
        "<|start|>user\nHi<|end|>\n<|start|>assistant\nHello<|end|>",
    ]
    assert texts[1].startswith(texts[0])
    assert steps["row_number"].tolist() == [1, 1, 2]

    recipe = {"policy": {"kind": "hf", "model": tiny(), "layers": 1}, "data": {"path": path, "held_out": 0.5}}
    recipe |= {"learner": {"kind": "inverse-soft-q", "gradient_steps": 1}, "updates": 3, "evaluate": {"every": 1}}
    first, *_, last = assert_resumes_exactly(tmp_path, recipe).history
    assert first["score"] == first["held_out_logprob"] != last["held_out_logprob"]
    with pytest.raises(SparringError, match="needs rewards"):
        train(tmp_path / "run", "shiq", path, policy)


def test_an_episode_that_ended_before_its_first_action_teaches_nothing(tiny):
    said = {"episode": 1, "reward": 0, "messages": [{"role": "user", "content": "a"}], "response": "b"}
    steps = Steps([{"episode": 0, "reward": -1, "observation": "a", "invalid": True}, said])
    assert len(teacher_forced(model(tiny), steps, [LoggedGame(steps)])) == 1


def test_replies_that_play_would_cut_are_counted(tiny, caplog):
    steps = Data(
        configure({"data": {"path": [{"prompt": "a", "completion": x} for x in ("b", "b c " * 9)]}}, {}, ""), []
    ).steps
    registry.build("learner", "clone").attach(
        model(tiny, max_new_tokens=4), LearnerContext([LoggedGame(steps)], [], 0, steps)
    )
    assert "1 of 2 replies are longer than the 4 tokens" in caplog.text


def test_a_log_may_keep_its_rewards_under_another_name():
    rows = [{"step": 1, "prompt": "2+2?", "completion": "4", "advantage": 0.0, "correct": 1.0}]
    data = Data(configure({"data": {"path": rows}}, {}, ""), [])
    assert (data.rewarded, data.steps["reward"].tolist()) == (True, [1.0])


@pytest.mark.parametrize(
    "row", [{"prompt": "2+2?", "completion": 4}, {"messages": [{"role": "user", "content": "2+2?"}], "response": "4"}]
)
def test_single_replies_are_episodes_of_their_own(row):
    steps = Data(configure({"data": {"path": [row, row]}}, {}, ""), []).steps
    assert (steps.trajectories().tolist(), steps["response"].tolist()) == ([0, 1], ["4", "4"])


def test_held_out_likelihood_is_for_a_whole_action(tiny):
    policy, game = model(tiny), load_game("maze")
    played, learner = sparring.play(game, policy, episodes=1).steps, registry.build("learner", "clone")
    learner.attach(policy, LearnerContext([game], [], 0, played, played.without("prompt_tokens", "tokens")))
    assert learner.held_out_logprob() == pytest.approx(played["logprob"].mean(), abs=1e-4)


@pytest.mark.parametrize("recipe", FROM_DATA)
def test_a_recipe_takes_a_step_and_resumes_exactly(tiny, tmp_path, recipe):
    settings = {"policy.model": tiny(), "policy.layers": 1, "updates": 3, "data.episodes": 6, "evaluate.every": 0}
    settings |= {"learner.gradient_steps": 1, "learner.batch_size": 2, "max_turns": 5}
    assert assert_resumes_exactly(tmp_path, recipe, settings).metrics["grad_norm"] > 0


CELL = {"observation": "You are in row 0, column 0.", "action": "down"}


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        (CELL | {"action": "left"}, "has the action 'left'. The legal actions there are down, right"),
        (CELL | {"action": None}, "has no action"),
        (CELL | {"observation": "Lost."}, "does not say what its prompt was"),
        (CELL | {"agent": "ghost"}, "has the agent 'ghost'"),
        (CELL | {"view": '{"rules": ""}', "game": "kuhn"}, "was played in kuhn, and the recipe has maze"),
        (CELL | {"view": '{"rules": "", "after": 2, "messages": []}'}, "has a 'view' that does not follow"),
        ({"prompt_tokens": [5], "tokens": [99999]}, "has token ids of another tokenizer"),
        ({"prompt_tokens": [5], "tokens": [6, 1], "response": "down"}, "has token ids of another tokenizer"),
        ({"messages": [{"role": "robot", "content": ""}]}, "has the unknown role 'robot'"),
        ({"messages": [{"role": "user", "content": "?"}]}, "has no reply"),
        ({"messages": [{"role": "user", "content": "?" * 600}], "response": "!"}, "is too long.*max_context"),
    ],
)
def test_a_row_that_does_not_fit_is_named(tiny, tmp_path, row, fault):
    rows = [{"episode": 0, "agent": "player_0", **CELL}, {"episode": 1, "agent": "player_0", **row}]
    with pytest.raises(SparringError, match=f"Row 2 {fault}"):
        train(tmp_path, "clone", rows, {"kind": "hf", "model": tiny(), "max_context": 500}, game="maze")


def test_a_network_has_no_soft_values(tmp_path):
    with pytest.raises(SparringError, match="shiq trains a language model or a trainable-table"):
        train(tmp_path, "shiq", sparring.play(Arms(), "random", episodes=2).steps, "network", game=Arms())


def test_a_diverging_run_stops_and_keeps_its_checkpoint(tmp_path):
    with pytest.raises(SparringError, match=r"diverged: a value has reached .* What was saved stands"):
        train(tmp_path, {"kind": "shiq", "learning_rate": 1e7}, tree_rows())
    assert not logits(load_policy(str(tmp_path)), "after ").any()
