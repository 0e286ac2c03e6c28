"""Real agent frameworks against the endpoint, with a small model that really samples its tool calls."""

import asyncio
import inspect
from importlib import import_module

import pytest
import torch
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM, AutoTokenizer

import sparring
from sparring import Steps, Task
from sparring.runs import Run
from tests.server.helpers import adder
from tests.tiny_models import save_tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("frameworks")]
NAMES = ["openai", "anthropic", "agents_sdk", "langgraph", "pydantic_ai", "smolagents"]
QUESTION = "What is 2 + 3?"


def task_of(name):
    agent = getattr(import_module("tests.server.frameworks"), f"with_{name}")
    return Task([QUESTION], lambda reply: reply == "5", agent=agent, name=name, turns=4, worst_return=0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A random model that has learnt by heart how a script plays in each framework."""
    folder = tmp_path_factory.mktemp("frameworks")
    base = save_tiny_model("wide-llama", folder / "base")
    played = [sparring.play(task_of(name), adder, episodes=8) for name in NAMES]  # with other ids of calls
    assert [each.returns for each in played] == [{"player_0": 1}] * len(NAMES)
    steps = Steps.joined(
        [each.steps.with_columns({"episode": each.steps["episode"] + 8 * n}) for n, each in enumerate(played)]
    )
    # The system prompt of smolagents would be thousands of this model's tokens, so each of its long lines becomes one.
    tokenizer, network = AutoTokenizer.from_pretrained(base), AutoModelForCausalLM.from_pretrained(base)
    tokenizer.add_tokens([x for x in steps.rows()[-1]["messages"][0]["content"].splitlines() if len(x) > 12])
    network.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    network.generation_config.eos_token_id = 1  # a tiny one has many
    for part in (tokenizer, network):
        part.save_pretrained(base)
    steps.write(folder / "calls.parquet")
    recipe = {
        "data": str(folder / "calls.parquet"),
        "updates": 2,
        "policy": {"kind": "hf", "model": base, "lora_rank": 0, "max_new_tokens": 40, "token_budget": 2048},
        "learner": {"kind": "clone", "learning_rate": 3e-3, "gradient_steps": 75, "batch_size": 0},
    }
    sparring.train(recipe, out=folder / "sft")
    assert Run(folder / "sft").metrics()[-1]["loss"] < 0.01
    return folder / "sft"


@pytest.mark.parametrize("name", NAMES)
def test_it_finishes_a_tool_episode_and_the_trainer_scores_what_was_sampled(model, name, tmp_path):
    recipe = {"game": task_of(name), "policy": f"{model}(temperature=0.7)", "updates": 1, "episodes": 4}
    sparring.train(recipe | {"learner": {"estimator": "reinforce"}, "evaluate": {"every": 0}}, out=tmp_path / "run")
    [metrics] = Run(tmp_path / "run").metrics()[1:]
    assert metrics["return/player_0"] >= 0.5
    assert metrics["ratio_gap"] < 1e-4

    plain = AutoModelForCausalLM.from_pretrained(max((model / "checkpoints").iterdir()))
    rows = Steps.read(max((tmp_path / "run/steps").iterdir())).rows()
    for row in {(*row["prompt_tokens"], *row["tokens"]): row for row in rows}.values():
        with torch.no_grad():
            logits = plain(torch.tensor([row["prompt_tokens"] + row["tokens"]])).logits[
                0, len(row["prompt_tokens"]) - 1 :
            ]
        expected = (logits / 0.7).log_softmax(-1)[range(len(row["tokens"])), row["tokens"]]
        assert_allclose(row["token_logprobs"], expected, atol=1e-4)

    won = next(row["episode"] for row in rows if row["reward"])
    first, second, *_ = (row for row in rows if row["episode"] == won)
    sampled = first["prompt_tokens"] + first["tokens"]
    assert (second["prompt_tokens"][: len(sampled)] == sampled) == (name != "smolagents")  # which rewrites its history


def test_each_finishes_a_tool_episode_with_the_served_model(model):
    frameworks = import_module("tests.server.frameworks")
    frameworks.ADDED.clear()
    with sparring.serve(f"{model}(temperature=0)", port=0) as url:
        answers = [getattr(frameworks, f"with_{name}")(QUESTION, url, "any") for name in NAMES]
        assert [asyncio.run(x) if inspect.isawaitable(x) else x for x in answers] == ["5"] * len(NAMES)
    assert [(2, 3)] * len(NAMES) == frameworks.ADDED
