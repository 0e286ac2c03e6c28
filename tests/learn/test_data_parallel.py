"""Processes that the real launcher has started, against one process."""

import json
import shutil
import signal
from contextlib import chdir
from pathlib import Path

import pytest
import torch

import sparring
from sparring.distributed.replicas import share_out
from sparring.learn.data_parallel import lead_or_follow
from sparring.policies.lm.logprobs import Reply
from sparring.runs import Run
from tests.helpers import cli_here, finished, launch, run_contents
from tests.learn import launched
from tests.lm.test_paths_agree import trained_a_little

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("data-parallel")]
TWO = ["--multi_gpu", "--num_processes=2"]
KUHN = {"game": "kuhn", "updates": 2, "episodes": 12, "evaluate.every": 0, "learner.learning_rate": 1e-3}
WRITING = {"policy.mode": "reason", "policy.max_new_tokens": 12, "policy.token_budget": 200}
DATA = {"data.policy": "random", "data.episodes": 6, "learner.gradient_steps": 2, "updates": 1}
ONE_MOVE = {"game": "kuhn", "episodes": 1, "max_turns": 1, "learner.estimator": "reinforce", "learner.entropy_coef": 1}
COMPARED = {
    "choosing": {"learner.entropy_coef": 0.1},
    "writing": WRITING | {"learner.invalid_penalty": 1, "learner.kl_coef": 0.1, "learner.epochs": 2},
    "stale": WRITING
    | {"learner.invalid_penalty": 1, "learner.loss": "gspo", "learner.sync_every": 2, "learner.importance": {}},
    "recomputed": WRITING | {"learner.invalid_penalty": 1, "policy.gradient_checkpointing": True},
    "roles": {"roles": {"player_0": {}, "player_1": {}}, "updates": 1},
    "taught": {"warm_start": {"teacher": "random", "updates": 1}},
    "clone": DATA | {"learner.kind": "clone", "learner.l2": 0.01},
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
    runs["afterwards"] = start("afterwards", COMPARED["choosing"])
    last = ["train", "--resume=second-dies", "--set=updates=1"]
    with chdir(folder := tmp_path_factory.mktemp("two")):
        sparring.train(**start("alone", COMPARED["writing"] | {"updates": 1}))
        sparring.train(**start("second-dies", {"policy.token_budget": launched.SECOND_DIES, "updates": 0}))
        Path("runs.json").write_text(json.dumps(runs))
        done = finished(launch(*TWO, "--quiet", launched.__file__, "runs.json", *last))
        Path("stderr").write_text(done.stderr)
    assert done.stdout.split() == list(runs), done.stderr  # once each, so only one process came back from `train`
    assert done.returncode != 0
    return folder


def seen(folder, name):
    return torch.load(folder / f"{name}.pt")


def assert_same_gradients(found, expected):
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(found, expected, strict=True):
        largest = max(gradient.abs().max().item() for gradient in theirs.values())
        assert largest > 0
        torch.testing.assert_close(ours, theirs, atol=1e-5 * min(largest, 1), rtol=0)


@pytest.mark.parametrize("name", COMPARED)
def test_two_processes_give_the_gradient_of_one(two, start, tmp_path, name):
    together, alone = seen(two, name), launched.observed(**start(tmp_path, COMPARED[name]))
    assert together.get("error") is alone.get("error") is None
    assert_same_gradients(together["gradients"], alone["gradients"])
    for ours, theirs in zip(together["history"], alone["history"], strict=True):
        assert ours == pytest.approx(theirs, abs=1e-5, rel=1e-5)
    busy = {(first > 0, second > 0) for first, second in together["tokens"]}
    assert busy == {{"first-idle": (False, True), "second-idle": (True, False)}.get(name, (True, True))}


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
        ("second-fails", "Process 1 of the launcher failed: MemoryError: none left"),
    ],
)
def test_a_failure_in_any_process_is_the_first_one_s_error(two, name, message):
    assert seen(two, name)["error"].startswith(message)
    assert seen(two, name)["error"].endswith(f"resume with: sparring train --resume {two / name}")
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


@pytest.mark.parametrize(("rank", "status"), [(0, 2), (1, 0)])
def test_sharding_is_refused_by_the_first_process(tmp_path, monkeypatch, rank, status):
    for name, value in {"ACCELERATE_USE_FSDP": "true", "WORLD_SIZE": 2, "RANK": rank, "LOCAL_RANK": rank}.items():
        monkeypatch.setenv(name, str(value))
    lead_or_follow.cache_clear()
    done = cli_here("train", "kuhn-lm", "--out", tmp_path / "run")
    assert (done.returncode, "FSDP is not used" in done.stderr) == (status, rank == 0)


def test_shares_keep_prefixes_together_and_even_out_what_is_new():
    rules = (9,) * 100  # which every process computes, so they count for nothing
    long, short = Reply((*rules, 1), (5,) * 30), [Reply((*rules, 2, 2, 2, 2), (n,) * 8) for n in range(3)]
    assert share_out([short[2], long, short[0], short[1]], 2) == [[1], [2, 3, 0]]
    assert sorted(share_out([long], 3)) == [[], [], [0]]
    assert share_out([], 2) == [[], []]
