"""DPO: against TRL's own trainer and a closed form, and the forms in which pairs come."""

import json
import shutil
from math import log

import pandas as pd
import pytest
import torch
from datasets import Dataset
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

import sparring
from sparring import Request, SparringError, Steps, View
from sparring.learn.build import build_trainer
from sparring.learn.config import Config
from tests.helpers import run_contents

TEXTS = [
    {"prompt": "Who wins?", "chosen": " The king wins.", "rejected": " A jack"},
    {"prompt": "Who wins?", "chosen": " King", "rejected": " Nobody does, as both pass."},
    {"prompt": "What now, with a queen?", "chosen": " Pass.", "rejected": " Bet one chip."},
    {"prompt": "Again?", "chosen": " No.", "rejected": " Yes, deal."},
]
# TRL also scores what a template writes after the token that ends a reply, so these write nothing there.
CHAT = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{{ '<|start|>assistant\n' if add_generation_prompt }}"
)
BARE = "{% for m in messages %}{{ m.content }}{{ '<|end|>' if m.role == 'assistant' }}{% endfor %}"


def said(role, content):
    return {"role": role, "content": content}


def conversational(row):
    earlier = [said("system", "Play."), said("user", "Ready?"), said("assistant", "Yes.")]
    sides = {name: [said("assistant", row[name])] for name in ("chosen", "rejected")}
    return {"prompt": [*earlier, said("user", row["prompt"])], **sides}


def implicit(row):
    return {name: row["prompt"] + row[name] for name in ("chosen", "rejected")}


FORMS = {
    "standard": (TEXTS, BARE),
    "standard, implicit": ([*map(implicit, TEXTS)], BARE),
    "conversational": ([*map(conversational, TEXTS)], CHAT),
    "conversational, implicit": ([implicit(conversational(row)) for row in TEXTS], CHAT),
}


def recipe(model, data, policy="", **learner):
    learner = {"kind": "dpo", "gradient_steps": 1, "batch_size": 0, **learner}
    return {"policy": f"hf:{model}({policy})", "data": data, "learner": learner, "evaluate": {"every": 1}}


def moved(weights):
    """Away from the reference, where every margin is 0 and a wrong sum would not show."""
    for name, weight in sorted(weights.items()):
        generator = torch.Generator().manual_seed(len(name))
        weight.data += 0.02 * torch.randn(weight.shape, generator=generator)


def loss_and_gradient(settings):
    [role] = build_trainer(Config(**settings)).roles.trained
    moved(role.policy.weights())
    metrics = role.learner.backward(role.learner._batch(0))
    return metrics, {name: weight.grad for name, weight in role.policy.weights().items()}


@pytest.mark.parametrize(("form", "imitation"), [*((form, 0) for form in FORMS), ("conversational", 0.7)])
def test_the_loss_and_the_gradient_are_trls(tiny, tmp_path, form, imitation):
    rows, template = FORMS[form]
    tokenizer = AutoTokenizer.from_pretrained(folder := shutil.copytree(tiny(), tmp_path / "model"))
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    metrics, ours = loss_and_gradient(recipe(folder, rows, "lora_rank=0", beta=0.3, imitation_coef=imitation))

    model, reference = (AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
    moved(dict(model.named_parameters()))
    losses = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, imitation]} if imitation else {}
    arguments = DPOConfig(str(tmp_path), beta=0.3, use_cpu=True, bf16=False, report_to="none", **losses)
    trainer = DPOTrainer(model, reference, arguments, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    loss = trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()

    assert abs(loss.item() - log(2)) > 0.02
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    theirs = {name: weight.grad for name, weight in model.named_parameters()}
    assert ours.keys() == theirs.keys()
    assert max(gradient.abs().max() for gradient in theirs.values()) > 0.1
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


def test_the_gradient_does_not_depend_on_the_micro_batches(tiny):
    engines = ("token_budget=4096", "token_budget=8", "token_budget=8, tuned=false")
    whole, *others = (loss_and_gradient(recipe(tiny(), TEXTS, engine, imitation_coef=0.5)) for engine in engines)
    for metrics, gradient in others:
        assert metrics == pytest.approx(whole[0], abs=1e-5)
        torch.testing.assert_close(gradient, whole[1], atol=1e-5, rtol=0)


def table_pairs():
    """`x` is preferred to `y` three times in four."""
    seen = {"observation": "Pick.", "legal": ["x", "y"], "terminated": True}
    return [
        seen | {"episode": f"{pair}{action}", "pair": pair, "action": action, "preferred": action == better}
        for pair, better in enumerate("xxyx")
        for action in "xy"
    ]


def train_table(out, rows, **learner):
    learner = {"kind": "dpo", "batch_size": 0, "gradient_steps": 30, "learning_rate": 0.1, **learner}
    return sparring.train({"policy": "trainable-table", "data": rows, "updates": 8, "learner": learner}, out=out)


def test_a_table_ends_at_the_log_odds_of_the_labels(tmp_path):
    trained = train_table(tmp_path, table_pairs(), beta=0.5)
    [(x, y)] = trained.policy.probabilities(
        [Request(view=View(observation="Pick.", actions=["x", "y"]), agent="player_0")]
    )
    assert 0.5 * log(x / y) == pytest.approx(log(3), abs=1e-3)
    assert (trained.metrics["accuracy"], trained.metrics["margin"]) == pytest.approx((0.75, log(3) / 2), abs=1e-3)


def test_held_out_prompts_show_what_carries_over(tiny, tmp_path):
    rows = [{"prompt": f"Card {k // 2}?", "chosen": "bet", "rejected": "pass" + "!" * (k % 2)} for k in range(16)]
    settings = recipe(tiny(), {"path": rows, "held_out": 0.25}, learning_rate=0.01) | {"updates": 2}
    context = build_trainer(Config(**settings)).roles.trained[0].learner.context
    assert (len(context.data), len(context.held_out)) == (24, 8)
    assert set(context.data["observation"]).isdisjoint(context.held_out["observation"])
    start, first, last = sparring.train(settings, out=tmp_path).history
    assert (start["held_out_accuracy"], start["held_out_margin"], first["loss"]) == (0.5, 0, log(2))
    assert last["held_out_accuracy"] == 1
    assert last["held_out_margin"] > 0
    assert last["score"] == last["held_out_logprob"] > start["score"] == -log(2)


def test_a_run_resumes_exactly_and_its_reference_is_where_it_started(tiny, tmp_path):
    (file := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, FORMS["conversational"][0])))
    settings = recipe(tiny(), {"path": str(file), "held_out": 0.3}, batch_size=1, learning_rate=0.01)
    first = sparring.train(settings | {"updates": 1}, out=tmp_path / "first")
    settings |= {"policy": str(first.path), "checkpoint_every": 1}
    whole = sparring.train(settings | {"updates": 3}, out=tmp_path / "whole")
    assert whole.history[1]["loss"] == log(2) != whole.history[2]["loss"]
    sparring.train(settings | {"updates": 1}, out=tmp_path / "part")
    file.unlink()
    shutil.rmtree(first.path)
    resumed = sparring.train(resume=tmp_path / "part", settings={"updates": 3})
    assert run_contents(resumed.path) == run_contents(whole.path)


@pytest.mark.slow
def test_the_recipe_takes_a_step(tiny, tmp_path):
    settings = {"policy.model": tiny(), "policy.layers": 1, "updates": 2}
    assert sparring.train("dpo-lm", out=tmp_path, settings=settings).metrics["grad_norm"] > 0


def test_clone_imitates_only_what_was_chosen(tiny, tmp_path):
    chosen = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in TEXTS]
    runs = [
        sparring.train(recipe(tiny(), rows, kind="clone") | {"updates": 1}, out=tmp_path / str(index))
        for index, rows in enumerate((TEXTS, chosen))
    ]
    assert_allclose(*(run.metrics["loss"] for run in runs))


def read(path):
    return [(row["messages"], row["response"], row["pair"], row["preferred"]) for row in Steps.read(path).rows()]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".csv"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_in_each_format(tmp_path, form, suffix):
    frame, file = pd.DataFrame(FORMS[form][0]), tmp_path / f"pairs{suffix}"
    if suffix == ".jsonl":
        frame.to_json(file, orient="records", lines=True)
    else:
        getattr(frame, f"to_{suffix[1:]}")(file, index=False)
    assert read(file) == [
        (conversational(row)["prompt"][0 if "conversational" in form else -1 :], row[side], pair, side == "chosen")
        for pair, row in enumerate(TEXTS)
        for side in ("chosen", "rejected")
    ]


ASKED, YES, NO = said("user", "Well?"), said("assistant", "Yes."), said("assistant", "No.")


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "Well?", "chosen": [ASKED, YES], "rejected": [ASKED, NO], "messages": [ASKED, YES]}, [ASKED]),
        ({"prompt": [ASKED], "chosen": [ASKED, YES], "rejected": [ASKED, NO]}, [ASKED]),
        ({"chosen": [ASKED, YES], "rejected": [ASKED | {"id": 7}, NO]}, [ASKED]),
        ({"prompt": [ASKED], "chosen": YES, "rejected": "No.", "reward": 7, "agent": "x"}, [ASKED]),
        ({"system": "Play.", "Prompt": "Well?", "Chosen": "Yes.", "Rejected": "No."}, [said("system", "Play."), ASKED]),
        ({"chosen": "\n\nHuman: Well?\n\nAssistant: Yes.", "rejected": "\n\nHuman: Well?\n\nAssistant: No."}, [ASKED]),
    ],
)
def test_other_ways_to_write_one_pair(row, prompt):
    assert read([row]) == [(prompt, "Yes.", 0, True), (prompt, "No.", 0, False)]


def test_a_side_may_have_several_replies_and_numbers_stay_as_they_were_typed(tmp_path):
    longer = [{"prompt": [ASKED], "chosen": [YES, ASKED, YES], "rejected": [NO]}]
    assert [messages for messages, *_ in read(longer)] == [[ASKED], [ASKED, YES, ASKED], [ASKED]]
    (tmp_path / "sums.csv").write_text("prompt,chosen,rejected\nA half?,0.50,007\n")
    assert [response for _, response, *_ in read(tmp_path / "sums.csv")] == ["0.50", "007"]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"prompt": "Well?", "chosen": "Yes.", "rejected": " "}, "Row 2 has no reply in 'rejected'"),
        ({"prompt": "Well?", "chosen": None, "rejected": "No."}, "Row 2 has no reply in 'chosen'"),
        ({"prompt": [said("user", None)], "chosen": "Yes.", "rejected": "No."}, "Row 2 has no 'prompt'"),
        ({"chosen": "Yes.", "rejected": "No."}, "Row 2 has no 'prompt'.*--column prompt=NAME"),
        ({"prompt": "Well?", "chosen": [said("bot", "Yes.")], "rejected": "No."}, "Row 2 has a 'chosen' that has the"),
        ({"prompt": "Well? " * 99, "chosen": "Yes.", "rejected": "No."}, "Row 2 is too long"),
    ],
)
def test_a_bad_pair_is_named(tiny, tmp_path, second, message):
    (file := tmp_path / "pairs.jsonl").write_text(f"{json.dumps(TEXTS[0])}\n{json.dumps(second)}")
    with pytest.raises(SparringError, match=f"pairs.jsonl: {message}"):
        sparring.train(recipe(tiny(), str(file), "max_context=64"), out=tmp_path / "run")


def test_data_without_whole_pairs_is_refused(tiny, tmp_path):
    with pytest.raises(SparringError, match=r"no preference pairs.*--column chosen=NAME"):
        sparring.train(recipe(tiny(), [{"prompt": "Well?", "completion": "Yes."}]), out=tmp_path)
    with pytest.raises(SparringError, match="Row 7 is in a pair that does not have two episodes"):
        train_table(tmp_path, table_pairs()[:-1])
