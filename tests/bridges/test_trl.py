"""Real training steps of TRL's trainer, with a tiny model."""

import json
import math
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import trl
from datasets import Dataset
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.chat_template_utils import qwen3_chat_template

from sparring import SparringError
from sparring.bridges import GRPOTrainer
from sparring.core import registry
from tests.bridges import scripted as script
from tests.bridges.scripted import END, Watched, config, scripted, tokens

pytestmark = pytest.mark.filterwarnings("ignore:.*experimental")


class Spy:
    """Keeps the rows that it is given, and returns the columns that it is told to."""

    def __init__(self, *needs, **columns):
        self.needs, self.columns, self.calls = needs, columns, []

    def __call__(self, steps):
        self.calls.append(steps.rows())
        return {"advantage": np.ones(len(steps))} | {name: make(steps) for name, make in self.columns.items()}

    def column(self, name):
        return [row[name] for row in self.calls[-1]]


def rewards(*values):
    return [{"reward": value} for value in values]


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def assert_rows(actual, expected):
    for row, wanted in zip(actual, expected, strict=True):
        assert_allclose(row, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("estimator", "theirs", "shared"),
    [
        ("grpo(eps=1e-4)", {}, {}),
        ("grpo(eps=1e-4)", {}, {"mask_truncated_completions": True, "num_iterations": 2, "beta": 0.1}),
        ("grpo(scale=none)", {"scale_rewards": "none"}, {"importance_sampling_level": "sequence", "loss_type": "grpo"}),
    ],
)
def test_our_grpo_gives_the_weights_of_trls_own(estimator, theirs, shared, tiny, tmp_path):
    def train(trainer, settings, **options):
        functions = [  # some completions have one score, and some have none
            lambda completion_ids, **_: [None if ids[0] % 3 == 0 else ids[0] % 7 for ids in completion_ids],
            lambda completion_ids, **_: [None if ids[0] % 2 == 0 else len(ids) for ids in completion_ids],
        ]
        sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3, "num_generations": 6}
        args = config(tmp_path, max_steps=3, reward_weights=[1, 0.25], **sizes, **shared, **settings)
        data = Dataset.from_dict({"prompt": ["You hold", "Each player antes", "The higher", "Bet"]})
        trained = trainer(tiny(), functions, args=args, train_dataset=data, **options)
        trained.train()
        return weights(trained.model)

    expected = train(trl.GRPOTrainer, theirs)
    assert (expected - weights(AutoModelForCausalLM.from_pretrained(tiny()))).abs().max() > 1e-2
    assert_allclose(train(GRPOTrainer, {}, estimator=estimator), expected, atol=1e-5)


def test_each_turn_gets_its_own_advantage_and_the_logs_show_it(tiny, tmp_path):
    # With the scores, rewards are [1, 2], [0] and [0, 3, 0]. So returns to go are [3, 2], [0], [3, 3, 0]: mean 11/6.
    masks, turns = ["110011", "11", "1010011"], [rewards(1, 0), [{}], rewards(0, 3, -1)]
    trainer = scripted(tiny(), tmp_path, "mars", masks, [2, 0, 1], turns, log_completions=True)
    trainer.train()
    three, two, zero = 7 / 6, 1 / 6, -11 / 6
    assert_rows(trainer.advantages(), [[three, three, 0, 0, two, two], [zero] * 2, [three, 0, three, 0, 0, zero, zero]])
    dumped = pq.read_table(tmp_path / "completions/completions_00001.parquet")["advantage"]
    assert_allclose(dumped, [2 / 3, -11 / 6, -1 / 3], atol=1e-6)
    assert trainer.state.log_history[0]["sparring/return"] == 2


@pytest.mark.parametrize(
    ("mask", "score", "turns"),
    [
        ("101", None, rewards(5, 5)),
        ("101", math.nan, []),
        ("101", 5, rewards(None, 5)),
        ("101", 5, rewards(0, math.nan)),
        ("101", 5, [{}, {"failed": True}]),
        ("000", 5, []),
    ],
)
def test_an_outage_is_missing_data(mask, score, turns, tiny, tmp_path):
    trainer = scripted(tiny(), tmp_path, "grpo(scale=none)", ["11", "11", mask], [1, 0, score], [None, None, turns])
    trainer.train()
    assert trainer.advantages() == [[0.5, 0.5], [-0.5, -0.5], [0, 0, 0]]
    assert trainer.state.log_history[0]["sparring/frac_missing"] == pytest.approx(1 / 3)


def test_a_batch_without_any_score_changes_nothing(tiny, tmp_path):
    trainer = scripted(tiny(), tmp_path, Spy(), ["11", "11"], [None, None])
    before = weights(trainer.model)
    trainer.train()
    assert torch.equal(weights(trainer.model), before)
    assert trainer.state.log_history[0]["sparring/frac_groups_without_signal"] == 1


def test_the_columns_that_an_estimator_sees(tiny, tmp_path):
    spy, turns = Spy("level"), [[{}, {"observation": "hall", "room": 4}], None, None, None]
    trainer = scripted(tiny(), tmp_path, spy, ["1001", "1101", "110", "11"], [1, 2, 3, 4], turns, 2, max_steps=2)
    trainer.train()
    decode = trainer.processing_class.decode
    assert spy.column("group") == [0, 0, 0, 0, 1, 1]
    assert spy.column("episode") == [0, 0, 1, 1, 2, 3]
    assert spy.column("reward") == [0, 1, 0, 2, 3, 4]
    assert spy.column("tokens") == [[10], [END], [20, 21], [END], [30, 31], [40, END]]
    assert spy.column("observation") == ["Task 0", "hall", "Task 0", decode([22]), "Task 1", "Task 1"]
    assert spy.column("action")[2] == decode([20, 21])
    assert spy.column("truncated") == [False, False, False, False, True, False]
    assert spy.column("room") == [None, 4, None, None, None, None]
    assert spy.column("level") == [5, 5, 5, 5, 6, 6]
    assert [rows[0]["progress"] for rows in spy.calls] == [0, 0.5]


def test_advantages_per_token_land_on_their_tokens(tiny, tmp_path):
    spy = Spy("tokens", token_advantages=lambda steps: [ids.tolist() for ids in steps["tokens"]])
    trainer = scripted(tiny(), tmp_path, spy, ["1100111", "011"], [0, 0])
    trainer.train()
    assert trainer.advantages() == [[10, 11, 0, 0, 14, 15, END], [0, 21, END]]
    spy.columns["token_mask"] = lambda steps: [(ids != END).tolist() for ids in steps["tokens"]]
    trainer.train()
    assert trainer.advantages() == [[10, 11, 0, 0, 14, 15, 0], [0, 21, 0]]


def test_every_estimator_runs_or_names_what_only_the_user_has(tiny, tmp_path):
    masks, turns = ["1011", "11", "10101", "111"], [rewards(0.5, 0), None, rewards(0, 0.25, 0), None]
    trainer = scripted(tiny(), tmp_path, "grpo", masks, [0, 1, 0, 0], turns, beta=0.1, per_device_eval_batch_size=4)
    supplied = {"observation", "action", "tokens", "progress", "logprob", "ref_logprob", "token_logprobs", "entropy"}
    supplied.add("ref_token_logprobs")
    for name in registry.names("estimator"):
        trainer.estimator = registry.build("estimator", name)
        if lacking := set(trainer.estimator.needs) - supplied:
            with pytest.raises(SparringError, match=f"needs .*'{min(lacking)}'"):
                trainer.evaluate()
        else:
            assert math.isfinite(trainer.evaluate()["eval_loss"]), name


def test_log_probabilities_and_entropies_are_the_models(tiny, tmp_path):
    spy, masks = Spy("ref_logprob"), ["11011", "11"]
    spy.wants = ["token_entropies"]
    trainer = scripted(tiny(), tmp_path, spy, masks, [0, 0], beta=0.1, max_steps=2)
    trainer.train()
    prompt, reply = AutoTokenizer.from_pretrained(tiny()).encode("Task 0"), tokens(0, masks[0])
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tiny())(torch.tensor([prompt + reply])).logits[0]
    plain = torch.distributions.Categorical(logits=logits[len(prompt) - 1 : -1])
    logprobs = plain.log_prob(torch.tensor(reply))[3:]
    before, after = (rows[1] for rows in spy.calls)  # the second turn, before and after one update
    assert_allclose(before["token_logprobs"], logprobs, atol=1e-4)
    assert_allclose(before["token_entropies"], plain.entropy()[3:], atol=1e-4)
    assert_allclose(after["ref_token_logprobs"], logprobs, atol=1e-4)
    assert before["logprob"] == pytest.approx(float(logprobs.sum()), abs=1e-4) == after["ref_logprob"]
    assert not np.allclose(after["token_logprobs"], logprobs, atol=1e-2)


def test_evaluation_has_its_own_groups_and_leaves_the_estimator_alone(tiny, tmp_path):
    sizes = {"per_device_eval_batch_size": 4, "num_generations_eval": 2}
    trainer = scripted(tiny(), tmp_path, "grpo(scale=none)", ["11"] * 4, [0, 2, 10, 14], **sizes)
    assert trainer.evaluate(Dataset.from_dict({"prompt": ["a", "b"]}))["eval_sparring/return"] == 6.5
    assert trainer.advantages() == [[-1, -1], [1, 1], [-2, -2], [2, 2]]

    trainer = scripted(tiny(), tmp_path, "role-baseline(decay=0.5)", ["11"] * 2, [4, 4], per_device_eval_batch_size=2)
    trainer.evaluate()
    trainer.train()
    assert trainer.advantages() == [[4, 4], [2, 2]]  # the baseline starts at 0


def test_a_resume_restores_the_estimator(tiny, tmp_path):
    job = (tiny(), tmp_path, "role-baseline(decay=0.5)", ["11"] * 2, [4, 4])
    scripted(*job, save_strategy="steps", save_steps=1).train()
    resumed = scripted(*job, max_steps=2)
    resumed.train(resume_from_checkpoint=True)
    assert resumed.advantages() == [[1, 1], [0.5, 0.5]]  # the baseline went 0, 2, 3 before the break


def test_tool_calls_are_turns(tiny, tmp_path, monkeypatch):
    class Maze:
        def reset(self, **_):
            self.rewards = []

        def go(self, room: int) -> str:
            """Walk on.

            Args:
                room: Where to.
            """
            self.rewards.append(room)
            return f"room {room}"

    def turn_func(completions, environments, **_):
        assert [len(messages) for messages in completions] == [3, 1]
        return [rewards(*maze.rewards, 0) for maze in environments]

    tokenizer, model = AutoTokenizer.from_pretrained(tiny()), AutoModelForCausalLM.from_pretrained(tiny())
    tokenizer.chat_template = qwen3_chat_template
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    call = '<tool_call>\n{"name": "go", "arguments": {"room": 6}}\n</tool_call>'
    call, stay, done = (tokenizer.encode(f"{text}<|im_end|>") for text in (call, "Stay", "Done"))
    sizes = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 200}
    trainer = Watched(
        model,
        lambda completions, **_: [0, 3],
        args=config(tmp_path, **sizes),
        train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": "Go"}]}]),
        processing_class=tokenizer,
        environment_factory=Maze,
        estimator="mars",
        turn_func=turn_func,
    )
    replies = iter([[call[:], stay], [done]])  # a random model calls no tool
    monkeypatch.setattr(trainer, "_generate_single_turn", lambda *_, **__: (next(replies), None, None))
    trainer.train()
    # Returns to go are [6, 0] and [3], with mean 3.
    walked = trainer.seen[call[0]]
    tool = len(walked) - len(call) - len(done)
    assert tool > 0
    assert walked == [3] * len(call) + [0] * tool + [-3] * len(done)


@pytest.mark.slow
def test_a_group_may_span_processes(tiny, tmp_path):
    job = {
        "model": tiny(),
        "folder": str(tmp_path),
        "estimator": "mars",
        "masks": ["11", "11", "101", "11111", "11", "11"],
        "scores": [0, 2, 1, 7, None, 4],
        "turns": [None, None, rewards(3, 0), None, None, None],  # the middle group's returns to go: [4, 1] and [7]
        "group_size": 2,
        "processes": 2,
    }
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*launch, "--nproc-per-node=2", script.__file__, json.dumps(job)], check=True, timeout=300)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first["advantages"] == [[-1, -1], [1, 1], [0, 0, -3]]
    assert second["advantages"] == [[3] * 5, [0, 0], [0, 0]]
    assert first["logged"] == [-1, 1, -1.5, 3, 0, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"estimator": "grop"}, "Unknown estimator 'grop'"),
        ({"estimator": Spy("value")}, "Spy needs 'value'. Give it for each turn"),
        ({"estimator": Spy("ref_token_logprobs")}, "only if beta is not 0"),
        ({"estimator": Spy(token_advantages=lambda steps: [[1.0] * 3] * len(steps))}, "token_advantages"),
        ({"turns": [rewards(1), None]}, "has 2 turns .* given for 1"),
        ({"turns": [[1, 2], None]}, "must be a list of dicts"),
        ({"turns": [rewards(1, "high"), None]}, "must be a number or None, not 'high'"),
        ({"scores": [0, math.inf]}, "Sequence 2 of the batch has the reward inf"),
        ({"scale_rewards": "batch"}, "takes the place of scale_rewards"),
        ({"multi_objective_aggregation": "normalize_then_sum"}, "takes the place of"),
    ],
)
def test_bad_input(change, message, tiny, tmp_path):
    job = {"estimator": "grpo", "masks": ["101", "11"], "scores": [0, 1]} | change
    with pytest.raises(SparringError, match=message):
        scripted(tiny(), tmp_path, **job).train()


def test_turns_are_needed_for_every_completion(tiny, tmp_path):
    trainer = scripted(tiny(), tmp_path, "grpo", ["11", "11"], [0, 1])
    trainer.turn_func = lambda **_: [rewards(1)]
    with pytest.raises(SparringError, match="an entry for each of the 2 completions"):
        trainer.train()


def test_another_release_of_trl_gets_a_warning(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("sparring.bridges.trl.trl", SimpleNamespace(__version__="1.21.0"))
    with pytest.warns(UserWarning, match="tested with TRL 1.20, not 1.21.0"):
        scripted(tiny(), tmp_path, "grpo", ["11", "11"], [0, 1])


def test_without_trl_the_error_has_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    with pytest.raises(SparringError, match=r"pip install '\.\[trl\]'"):
        from sparring.bridges import GRPOTrainer  # noqa: F401
