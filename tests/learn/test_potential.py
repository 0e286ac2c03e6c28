"""The column `potential`, against Transformers' own probabilities."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sparring
from sparring import SparringError
from sparring.games.tasks.task import Task
from tests.helpers import run_contents
from tests.learn.test_distillation import last_rows, plain_prompt


def quiz(**row):
    return Task(data=[{"prompt": "Which?", **row}], reward=length, worst_return=0, user=f"{__name__}:insists", turns=2)


def length(reply):
    return len(reply)


def insists(view):
    return "Sure?"


def train(out, game, policy, estimator="spae(question='Say it.')", **settings):
    recipe = {"game": game, "policy": policy, "learner": {"estimator": estimator}, "evaluate": {"every": 0}}
    return sparring.train(recipe | {"updates": 1, "episodes": 4} | settings, out=out)


@pytest.mark.parametrize("choices", [["b", "a", "c"], None])
def test_after_each_turn_the_model_is_asked_for_the_answer(tiny, tmp_path, choices):
    folder = tiny()
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    rows = last_rows(train(tmp_path, quiz(answer="a", choices=choices), f"hf:{folder}(max_new_tokens=5)"))
    own = [row for row in rows if row["trained"]]
    assert {row["turn"] for row in own} == {0, 2}
    for row in own:
        told = "Sure?\n\nSay it." if row["turn"] == 0 and not row["invalid"] else "Say it."
        said = [{"role": "assistant", "content": row["response"]}, {"role": "user", "content": told}]
        prompt, chances = plain_prompt(folder, row["messages"] + said), {}
        for answer in ("c", "b", "a"):
            tokens = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
            with torch.no_grad():
                each = torch.distributions.Categorical(
                    logits=model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
                )
            chances[answer], entropy = (
                each.log_prob(torch.tensor(tokens)).sum().exp().item(),
                each.entropy().sum().item(),
            )
        accuracy = chances["a"]
        if choices:
            shares = np.array([*chances.values()]) / sum(chances.values())
            accuracy, entropy = shares[-1], -shares @ np.log(shares)
        confidence = np.exp(-entropy)
        assert row["potential"] == pytest.approx(1.5 * accuracy * confidence + 0.5 * accuracy - confidence, rel=1e-3)


def test_a_run_resumes_exactly(tiny, tmp_path):
    game, policy = quiz(answer="a", choices=["a", "b"]), f"hf:{tiny()}(max_new_tokens=5, layers=1)"
    whole = train(tmp_path / "whole", game, policy, updates=2, checkpoint_every=1)
    assert whole.metrics["ratio_gap"] < 1e-4 < whole.metrics["grad_norm"]
    train(tmp_path / "part", game, policy, checkpoint_every=1)
    assert run_contents(sparring.train(resume=tmp_path / "part", settings={"updates": 2}).path) == run_contents(
        whole.path
    )


@pytest.mark.parametrize(
    ("game", "policy", "message"),
    [
        ("maze", "trainable-table", "'potential', so the policy must be a language model"),
        ("lock", "hf:{}", "lock has no rows"),
        (quiz(answr="a"), "hf:{}(max_new_tokens=2)", "`answer`: Unknown field 'answer'.*answr"),
        (quiz(answer=0, choices=["a", "b"]), "hf:{}(max_new_tokens=2)", "must be a list that has the answer '0'"),
    ],
)
def test_a_task_without_a_known_answer_is_refused(tiny, tmp_path, game, policy, message):
    with pytest.raises(SparringError, match=message):
        train(tmp_path, game, policy.format(tiny()))
