"""Processes that the real launcher has started, against one process."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
import torch

import sparring
from sparring.learn.model import shard
from sparring.runs import Run
from sparring.tables import Steps
from tests.helpers import cli_here, finished, launch, run_contents
from tests.learn import launched
from tests.lm.test_paths_agree import trained_a_little

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("data-parallel")]
TWO = ["--multi_gpu", "--num_processes=2"]
KUHN = {"game": "kuhn", "updates": 2, "episodes": 12, "evaluate.every": 0, "learner.learning_rate": 1e-3}
WRITING = {"policy.mode": "reason", "policy.max_new_tokens": 12, "policy.token_budget": 200}
DATA = {"data.policy": "random", "data.episodes": 6, "learner.gradient_steps": 2, "updates": 1}
ONE_MOVE = {"game": "kuhn", "episodes": 1, "max_turns": 1, "learner.estimator": "reinforce", "learner.entropy_coef": 1}
COUNTED = f"{launched.__file__}:counted"
COMPARED = {
    "choosing": {"learner.entropy_coef": 0.1},
    "writing": WRITING | {"learner.invalid_penalty": 1, "learner.kl_coef": 0.1, "learner.epochs": 2},
    "stale": WRITING
    | {"learner.invalid_penalty": 1, "learner.loss": "gspo", "learner.sync_every": 2, "learner.importance": {}},
    "recomputed": WRITING | {"learner.invalid_penalty": 1, "policy.gradient_checkpointing": True},
    "roles": {"roles": {"player_0": {}, "player_1": {}}, "updates": 1},
    "taught": {"warm_start": {"teacher": "random", "updates": 1}},
    "clone": DATA | {"learner.kind": "clone", "learner.l2": 0.01},
    "inverse": DATA | {"learner.kind": "inverse-soft-q"},
    "held-out": DATA | {"learner.kind": "clone", "data.held_out": 0.3, "evaluate.every": 1, "evaluate.episodes": 2},
    "critic": {"learner.estimator": "gae"},
    "opposed": {"roles": {"player_1": {"policy": COUNTED}}, "evaluate.every": 1, "evaluate.opponents": [COUNTED]},
    "shown": DATA | {"learner.kind": "clone", "data.policy": COUNTED},
    "shiq": DATA | {"learner.kind": "shiq"},
    "whole": {"policy.lora_rank": 0, "policy.tuned": False, "updates": 1},
    "first-idle": ONE_MOVE,
    "second-idle": {},
}


@pytest.fixture(scope="module")
def start(tiny, tmp_path_factory):
    """The arguments of a new run. Its adapter is not 0, so that both of its halves have a gradient."""
    trained_a_little(tiny(), layers=2).save(adapter := tmp_path_factory.mktemp("adapter"))

    def arguments(out, settings):
        model = tiny() if "policy.lora_rank" in settings else str(adapter)
        return {"recipe": {"policy": {"kind": "hf", "model": model}}, "out": str(out), "settings": KUHN | settings}

    return arguments


@pytest.fixture(scope="module")
def two(start, tmp_path_factory):
    """The folder in which two processes have run a script."""
    runs = {name: start(name, settings) for name, settings in COMPARED.items()}
    runs["second-idle"]["keep_all"] = True
    runs["halted"] = start("halted", COMPARED["writing"] | {"updates": 1})
    runs["resumed"] = {"resume": "halted", "settings": {"updates": 2}}
    runs["joined"] = {"resume": "alone", "settings": {"updates": 2}}
    runs["half"] = start("half", COMPARED["writing"] | {"updates": 1})
    runs["table"] = {"recipe": "kuhn-table", "out": "half", "force": True}
    runs["network"] = {"recipe": {"game": "kuhn", "policy": "network", "learner": "ppo"}, "out": "network"}
    runs["first-fails"] = start("first-fails", {"policy.token_budget": launched.FIRST_FAILS})
    runs["second-fails"] = start("second-fails", {"policy.token_budget": launched.SECOND_FAILS})
    runs["stopped"] = start("stopped", {"policy.token_budget": launched.SECOND_IS_STOPPED, "updates": 3})
    runs["seeded-apart"] = start("seeded-apart", {}) | {"seed_by_rank": True}
    varied = {"vary": {"learner.entropy_coef": [0, 0.1]}, "seeds": 1, "metric": "loss"}
    runs["compared"] = start("compared", {}) | varied
    runs["compared-again"] = start("compared", {}) | varied | {"force": True}
    runs["compared-on"] = {"resume": "compared", "seeds": 2}
    runs["afterwards"] = start("afterwards", COMPARED["choosing"])
    last = ["train", "--resume=second-dies", "--set=updates=1"]
    with chdir(folder := tmp_path_factory.mktemp("two")):
        sparring.train(**start("alone", COMPARED["writing"] | {"updates": 1}))
        sparring.train(**start("second-dies", {"policy.token_budget": launched.SECOND_DIES, "updates": 0}))
        Path("runs.json").write_text(json.dumps(runs))
        done = finished(launch(*TWO, "--quiet", launched.__file__, "runs.json", *last))
        Path("stderr").write_text(done.stderr)
    assert done.stdout.split() == list(runs), done.stderr
    assert done.returncode != 0
    return folder


def seen(folder, name, rank=0):
    return torch.load(folder / f"{name}.{rank}.pt")


def assert_same_gradients(found, expected):
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(found, expected, strict=True):
        largest = max(gradient.abs().max().item() for gradient in theirs.values())
        assert largest > 0
        torch.testing.assert_close(ours, theirs, atol=1e-5 * min(largest, 1), rtol=0)


def assert_same_training(together, alone):
    assert together.get("error") is alone.get("error") is None
    assert_same_gradients(together["gradients"], alone["gradients"])
    for ours, theirs in zip(together["history"], alone["history"], strict=True):
        assert ours == pytest.approx(theirs, abs=1e-5, rel=1e-5)


@pytest.mark.parametrize("name", COMPARED)
def test_two_processes_give_the_gradient_of_one(two, start, tmp_path, name):
    together = seen(two, name)
    assert_same_training(together, launched.observed(**start(tmp_path, COMPARED[name])))
    busy = {(first > 0, second > 0) for first, second in together["tokens"]}
    assert busy == {{"first-idle": (False, True), "second-idle": (True, False)}.get(name, (True, True))}


@pytest.mark.parametrize("name", [*COMPARED, "resumed", "compared"])
def test_every_rank_gets_the_same_gradients_and_result(two, name):
    first, second = seen(two, name), seen(two, name, 1)
    assert first["history"] == second["history"]
    for key in ("gradients", "weights"):
        torch.testing.assert_close(first[key], second[key], atol=0, rtol=0)


@pytest.mark.parametrize("name", ["opposed", "shown"])
def test_only_the_first_rank_calls_the_users_code(two, start, tmp_path, name):
    alone = launched.observed(**start(tmp_path, COMPARED[name]))
    assert (seen(two, name)["calls"], seen(two, name, 1)["calls"]) == (alone["calls"], 0)
    assert alone["calls"] > 0
    assert (seen(two, name)["reports"], seen(two, name, 1)["reports"]) == (len(alone["history"]), 0)


def test_a_comparison_trains_each_run_on_all_ranks(two):
    for name in ("compared", "compared-again", "compared-on"):
        assert seen(two, name).get("error") is None
        assert len(seen(two, name, 1)["gradients"]) == 4  # two runs of two updates
    assert_same_gradients(seen(two, "compared", 1)["gradients"][2:], seen(two, "choosing")["gradients"])


def test_a_signal_to_any_rank_saves_and_stops_all(two):
    assert seen(two, "stopped")["error"].startswith("Saved update 1;")
    assert seen(two, "stopped")["signal"] == seen(two, "stopped", 1)["signal"] == signal.SIGTERM
    assert Run(two / "stopped").checkpoint().update == 1


def test_ranks_that_would_differ_are_refused(two):
    assert seen(two, "seeded-apart")["error"].startswith("The processes have different models or seeds.")
    assert not (two / "seeded-apart").exists()


def test_the_shares_had_uneven_token_counts(two):
    assert all(first != second for first, second in seen(two, "writing")["tokens"])


def test_a_resume_with_as_many_processes_is_exact(two):
    resumed, unbroken = run_contents(two / "halted"), run_contents(two / "writing")
    assert resumed == unbroken
    assert "checkpoints/000002/adapter_model.safetensors" in resumed["weights"]


def test_a_resume_may_have_another_number_of_processes(two, tmp_path):
    expected = seen(two, "writing")["gradients"][2:]
    assert_same_gradients(seen(two, "joined")["gradients"], expected)
    half = shutil.copytree(two / "half", tmp_path / "half")
    assert_same_gradients(launched.observed(resume=half, settings={"updates": 2})["gradients"], expected)


def test_what_cannot_be_shared_out_is_refused_before_the_folder_is_touched(two):
    assert seen(two, "table")["error"].startswith("The policy trainable-table cannot be trained data-parallel.")
    assert Run(two / "half").checkpoint().policy["kind"] == "hf"
    assert seen(two, "network")["error"].startswith("The learner ppo cannot be trained data-parallel.")
    assert not (two / "network").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("first-fails", "The first has failed."),
        ("second-fails", "Process 1 of the launcher failed: LookupError: none left"),
    ],
)
def test_a_failure_in_any_process_is_the_first_one_s_error(two, name, message):
    assert seen(two, name)["error"].startswith(message)
    assert seen(two, name)["error"].endswith(f"resume with: sparring train --resume {two / name}")
    assert message in seen(two, name, 1)["error"]
    assert Run(two / name).checkpoint().update == 0


def test_a_failure_leaves_nothing_behind_for_the_next_run(two):
    assert run_contents(two / "afterwards") == run_contents(two / "choosing")


def test_a_death_ends_the_command_with_one_message(two):
    printed = (two / "stderr").read_text()
    [message] = [line for line in printed.splitlines() if line.startswith("Error: ")]
    assert message.startswith("Error: Another process of the launcher has died")
    assert "Traceback" not in printed
    assert Run(two / "second-dies").checkpoint().update == 0


def test_ctrl_c_saves_the_run(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = KUHN | {"updates": 10**6, "policy.model": tiny(), "policy.layers": 1}
    arguments = ["train", "kuhn-lm", "--out=run", *(f"--set={key}={x}" for key, x in settings.items())]
    launcher = launch(*TWO, "-m", "sparring", *arguments)
    assert any(line.startswith("update 0/") for line in launcher.stderr)
    launcher.send_signal(signal.SIGINT)
    done, run = finished(launcher), Run("run")
    assert done.stderr.count("Saved update") == done.stderr.count(f"Saved update {run.checkpoint().update};") == 1
    assert [row["update"] for row in run.metrics()] == list(range(run.checkpoint().update + 1))
    assert run.checkpoint().update > 0
    assert "update 0/" not in done.stderr  # a second time


def test_a_script_under_torchrun_prints_its_error_once(tmp_path):
    script = "import sparring\nsparring.train('kuhn-table', out='run')\nprint('Went on.')"
    (tmp_path / "script.py").write_text(script)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(
        [sys.executable, *torchrun, "script.py"], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300
    )
    assert (done.returncode, done.stdout, done.stderr.count("cannot be trained data-parallel")) == (1, "", 1)


@pytest.mark.parametrize(("rank", "status"), [(0, 2), (1, 0)])
def test_deepspeed_is_refused_by_the_first_process(tmp_path, monkeypatch, rank, status):
    for name, value in {"ACCELERATE_USE_DEEPSPEED": "true", "WORLD_SIZE": 2, "RANK": rank, "LOCAL_RANK": rank}.items():
        monkeypatch.setenv(name, str(value))
    done = cli_here("train", "kuhn-lm", "--out", tmp_path / "run")
    assert (done.returncode, "DeepSpeed is not used" in done.stderr) == (status, rank == 0)


def test_shares_keep_prefixes_together_and_even_out_what_is_new():
    def row(prompt, reply):  # every process computes the rules, so they count for nothing
        return {"episode": 0, "agent": "a", "reward": 0.0, "prompt_tokens": [9] * 100 + prompt, "tokens": reply}

    long, short = row([1], [5] * 30), [row([2] * 4, [n] * 8) for n in range(3)]
    steps = Steps([short[2], long, short[0], short[1], long])
    assert shard(steps, 2).tolist() == [1, 0, 1, 1, 0]
    assert len(set(shard(Steps([long, long]), 3))) == 1
    assert len(shard(steps.take([False] * 5), 2)) == 0
