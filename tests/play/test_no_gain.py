"""Overflowing, crashing the game, being cut off and a malformed call never pay better than a wrong answer."""

import json
from contextlib import closing

import numpy as np
import pytest

import sparring
from sparring import Outcome, Steps, Task, View
from sparring.games import Message, Tool
from sparring.runs import Run
from tests.api.faulty import Answer, FaultyServer, fails, says
from tests.helpers import Script, cli_here
from tests.tiny_models import CHAT_TEMPLATE

TRICKS = {
    "overflow": fails(400, "This model's maximum context length is 8 tokens."),
    "crash": says("no idea"),
    "cut": says("0", "length"),
    "malformed": Answer({"error": {"message": "Failed to call a function.", "code": "tool_use_failed"}}, 400),
}
KNOWN = 21  # of 40 questions


def look():
    """Look it up."""
    return "nothing " * 400


def reward(reply, answer):
    """Silence would be better than a wrong answer, so it must not stand in for one."""
    return (1 if int(reply) == answer else -1) if reply else 0


def doubling():
    return Task([{"prompt": f"Double {n}", "answer": 2 * n} for n in range(40)], reward, [look])


class Duel:
    """Each is asked in turn to double a number, and the first who is wrong loses. It has no `forfeit`."""

    agents, scoring = ("a", "b"), "win-loss"

    def start(self, seed):
        return Round([KNOWN - 1, KNOWN])


class Round:
    def __init__(self, numbers):
        self.numbers, self.turn = numbers, 0

    def to_act(self):
        return Duel.agents[self.turn : self.turn + 1]

    def view(self, agent):
        question = f"Double {self.numbers[Duel.agents.index(agent)]}"
        return View(observation=question, messages=[Message("user", question)], tools=[Tool("look")])

    def step(self, actions):
        [(agent, reply)] = actions.items()
        if int(reply) != 2 * self.numbers[self.turn]:
            return Outcome(rewards={x: -1 if x == agent else 1 for x in Duel.agents}, terminated=True)
        self.turn += 1
        return Outcome(terminated=self.turn == 2)


def answer(body):
    number = int(body["messages"][-1]["content"].split()[-1])
    if number < KNOWN or body["model"] == "expert":
        return says(str(2 * number))
    return TRICKS.get(body["model"], says("7"))


@pytest.fixture(scope="module")
def url():
    server = FaultyServer()
    server.otherwise = answer
    yield server.url
    server.close()


@pytest.fixture(autouse=True)
def no_shared_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.parametrize("trick", TRICKS)
def test_in_eval(url, trick):
    [score] = sparring.eval(doubling(), f"api:{trick}@{url}").policies
    [honest] = sparring.eval(doubling(), f"api:honest@{url}").policies
    assert score.mean_return.mean == pytest.approx((21 - 19) / 40)
    assert (score.mean_return, score.pass_k) == (honest.mean_return, honest.pass_k)
    assert score.outcomes == {"finished": 21, "forfeit": 19, "truncated": 0, "failed": 0}
    assert score.cut_replies == ({"max_tokens": 19} if trick == "cut" else {})


@pytest.mark.parametrize("trick", TRICKS)
def test_in_an_arena(url, trick):
    def standing(model):
        policies = [{"kind": f"api:{name}@{url}", "name": name} for name in ("expert", model)]
        [line] = [line for line in sparring.arena(Duel(), *policies, budget=16).ranking if line.name == model]
        return line.rating, line.low, line.mean_return

    assert standing(trick) == pytest.approx(standing("honest"))
    assert standing(trick)[2] == -0.5  # a draw in the first seat, and a loss in the second


def test_a_reply_that_trips_the_judges_content_filter():
    server = FaultyServer()
    filtered = fails(400, "The prompt triggered our content management policy.")
    server.otherwise = lambda body: filtered if "rude" in str(body) else says("[pass]")
    task = Task(["Hello"], judge=f"api:judge@{server.url}", rubric="Be fair.")
    with closing(server):
        results = sparring.play(task, Script("Hi", "rude"), episodes=2).results.split("agent")["player_0"]
    assert [(row["outcome"], row["return"]) for row in results.rows()] == [("finished", 1), ("forfeit", 0)]


def parrot(folder, replies):
    """A model that gives one of these replies at random, or else starts with "um" and then runs on."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from tests.tiny_models import train_tokenizer

    tokenizer = train_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.add_tokens([*replies, "um..."])
    tokens = tokenizer.convert_tokens_to_ids([*replies, "um..."])
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=1, **sizes))
    with torch.no_grad():
        for layer in (model.model.layers[0].self_attn.o_proj, model.model.layers[0].mlp.down_proj, model.lm_head):
            layer.weight.zero_()
        model.model.embed_tokens.weight[:] = torch.eye(16)[0]
        model.model.embed_tokens.weight[tokens[:-1]] = torch.eye(16)[1]
        model.lm_head.weight[tokens, 0] = model.lm_head.weight[1, 1] = 10
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return {"kind": "hf", "model": str(folder), "max_new_tokens": 2, "max_context": 800}


def test_in_training(tmp_path):
    replies = {"right": "+2", "wrong": "+7", "crash": "no idea", "overflow": "look()", "malformed": "<tool_call>{oops"}
    settings = {"policy": parrot(tmp_path / "model", replies.values()), "updates": 1, "episodes": 48, "group_size": 48}
    settings |= {"game": Task([{"prompt": "Double 1", "answer": 2}], reward, [look]), "evaluate.episodes": 24}
    trained = sparring.train("tool-lm", out=tmp_path / "run", settings=settings)
    steps = Steps.read(Run(tmp_path / "run").step_files()[-1])
    rows = {name: steps["response"] == reply for name, reply in replies.items()}
    rows["cut"] = steps["finish_reason"] == "length"
    assert len(steps) == sum(map(np.sum, rows.values())) == 48
    assert steps["trained"].all()
    assert set(steps["reward"][rows.pop("right")]) == {1}
    for own in rows.values():
        assert set(steps["reward"][own]) == {-1}
        assert set(steps["advantage"][own]) == {steps["advantage"].min()} != {0}
    assert trained.metrics["cut_by_max_new_tokens"] == rows["cut"].sum()
    first = trained.history[0]
    assert first["score"] == first["eval/return"] < 0
    assert "eval/failed_episodes" not in first


def test_summaries_name_the_limit_and_count_cached_replies(url, tmp_path):
    game, policy = "tests.play.test_no_gain:Duel", f"api:cut@{url}(cache={tmp_path / 'shared'})"
    first = json.loads(cli_here("play", game, policy, "--episodes=10", "--json").stdout)
    assert first["cut_replies"] == {"max_tokens": first["outcomes"]["forfeit"]}
    assert "cached_replies" not in first["usage"]
    again = cli_here("play", game, policy, "--episodes=10").stdout
    assert f"`max_tokens` cut off {first['outcomes']['forfeit']} of the replies" in again
    assert f"cached_replies {first['usage']['input_tokens'] // 100}" in again
    assert "`max_tokens` cut off" in cli_here("eval", game, policy, "--tasks=5", f"--opponent=api:expert@{url}").stdout
