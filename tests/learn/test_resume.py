"""However a run is stopped, it resumes to the weights, rows and metrics of an unbroken one."""

import json
import os
import resource
import shutil
import signal
import subprocess
import time

import pytest
import tomli_w

import sparring
from sparring import Interrupted, SparringError
from sparring.exact.graph import GameGraph
from sparring.runs import Run
from tests.helpers import SPARRING, cli_here, run_contents

BASE = {"game": "kuhn", "updates": 6, "episodes": 12, "checkpoint_every": 4, "evaluate": {"every": 3, "episodes": 4}}
SCHEDULES = {"entropy_coef": {"start": 0.2, "end": 0}, "kl_coef": 0.05, "optimism": 1}
TABLE = BASE | {
    "game": ["leduc", "kuhn"],
    "policy": "trainable-table",
    "learner": {"estimator": "role-baseline", "learning_rate": {"start": 0.3, "end": 0.1}, **SCHEDULES},
}
MODELS = {
    "cached trunk": ({"layers": 1}, {"optimizer": "shampoo", "learning_rate": 0.02}),
    "reason": ({"mode": "reason", "max_new_tokens": 4, "layers": 2}, {"invalid_penalty": 1, "betas": [0.9, 0.99]}),
    "full weights": ({"lora_rank": 0}, {"loss": "ppo-clip", "epochs": 2}),
}


def model_recipe(tiny, name):
    policy, learner = MODELS[name]
    return BASE | {"policy": {"kind": "hf", "model": tiny("wide-llama"), **policy}, "learner": SCHEDULES | learner}


def signal_at(update, number=signal.SIGINT):
    return lambda row, updates: row["update"] == update and os.kill(os.getpid(), number)


@pytest.fixture(scope="module", autouse=True)
def _each_game_is_enumerated_once():
    """Dozens of runs here would each spend most of their time on the same graph, which nothing changes."""
    build, built = GameGraph.__init__, {}

    def remembered(graph, game, *limits, **options):
        if (key := repr((game.name, limits, options))) not in built:
            build(graph, game, *limits, **options)
            built[key] = vars(graph)
        vars(graph).update(built[key])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GameGraph, "__init__", remembered)
        yield


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run_contents(sparring.train(TABLE, out=tmp_path_factory.mktemp("unbroken")).path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_says_how_to_resume(tmp_path, unbroken, number):
    with pytest.raises(Interrupted, match=f"Saved update 2; resume with: sparring train --resume {tmp_path}"):
        sparring.train(TABLE, out=tmp_path, progress=signal_at(1, number))
    assert Run(tmp_path).checkpoint().update == 2
    assert run_contents(sparring.train(resume=tmp_path).path) == unbroken


@pytest.mark.parametrize("name", MODELS)
def test_a_language_model_resumes_exactly(tiny, tmp_path, name):
    recipe = model_recipe(tiny, name)
    whole = sparring.train(recipe, out=tmp_path / "whole")
    assert whole.metrics["kl"] > 0
    with pytest.raises(Interrupted):
        sparring.train(recipe, out=tmp_path / "stopped", progress=signal_at(1))
    (tmp_path / "stopped").rename(tmp_path / "moved")
    assert run_contents(sparring.train(resume=tmp_path / "moved").path) == run_contents(whole.path)


def test_a_crash_at_any_write_is_resumed(tmp_path, unbroken, monkeypatch):
    """A copy of the folder at each rename, sync and deletion is what a kill at that moment would leave."""
    live, copies = tmp_path / "live", []

    def after_a_copy(call):
        def wrapped(*arguments, **options):
            copies.append(shutil.copytree(live, tmp_path / str(len(copies))))
            return call(*arguments, **options)

        return wrapped

    monkeypatch.setattr("sparring.learn.api.write_report", lambda *_: None)
    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "fsync", "rmdir"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        sparring.train(TABLE, out=live)
    assert len(copies) > 60
    for copy in copies[::3]:
        if (copy / "config.toml").exists():
            with (copy / "metrics.jsonl").open("a") as log:
                log.write('{"update": 9, "cut o')
            sparring.train(resume=copy)
        else:
            sparring.train(TABLE, out=copy)
        assert run_contents(copy) == unbroken


def start(recipe, folder, *arguments):
    (folder / "recipe.toml").write_text(tomli_w.dumps(recipe))
    command = [*SPARRING, "train", folder / "recipe.toml", "--out", folder / "run", *arguments]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def wait_for(process, folder, pattern):
    while not any(folder.glob(pattern)):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.001)


@pytest.mark.slow
def test_sigkill_during_a_save_and_a_resume_in_another_process(tiny, tmp_path):
    recipe = model_recipe(tiny, "cached trunk") | {"updates": 12, "checkpoint_every": 1}
    with start(recipe, tmp_path) as process:
        wait_for(process, tmp_path, "run/checkpoints/.00000[3-9].*.partial")
        process.kill()
    assert process.returncode == -signal.SIGKILL
    resumed = cli_here("train", "--resume", tmp_path / "run", "--json")
    whole = sparring.train(recipe, out=tmp_path / "whole")
    assert json.loads(resumed.stdout) == whole.metrics
    assert run_contents(tmp_path / "run") == run_contents(whole.path)


@pytest.mark.slow
def test_a_live_run_is_locked_and_sigterm_ends_it_cleanly(tmp_path):
    with start(TABLE | {"updates": 10_000}, tmp_path) as process:
        try:
            wait_for(process, tmp_path, "run/steps/000002.parquet")
            with pytest.raises(SparringError, match="Another process is training"):
                sparring.train(resume=tmp_path / "run")
        finally:
            process.terminate()
        message = process.stderr.read()
    assert process.returncode == 143
    assert f"sparring train --resume {tmp_path / 'run'}" in message
    assert "Traceback" not in message


@pytest.mark.parametrize("limit", [3000, 50_000], ids=["steps", "checkpoint"])
def test_a_disk_that_takes_no_more_gives_one_message_and_loses_nothing(tmp_path, unbroken, limit):
    with pytest.raises(Interrupted):
        sparring.train(TABLE, out=tmp_path, progress=signal_at(1))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        with pytest.raises(SparringError, match=r"Cannot write .*File too large.*sparring train --resume"):
            sparring.train(resume=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not list(tmp_path.rglob("*.partial"))
    assert run_contents(sparring.train(resume=tmp_path).path) == unbroken


def test_a_resume_may_raise_updates(tmp_path, unbroken):
    over = {f"learner.{name}.over": 6 for name in ("learning_rate", "entropy_coef")}
    sparring.train(TABLE, out=tmp_path, settings={"updates": 3, **over})
    assert run_contents(sparring.train(resume=tmp_path, settings={"updates": 6}).path) == unbroken
    with pytest.raises(SparringError, match="has done 6 updates"):
        sparring.train(resume=tmp_path, settings={"updates": 5})


def test_a_changed_configuration_is_refused(tmp_path):
    sparring.train(TABLE, out=tmp_path, settings={"updates": 1, "evaluate.every": 0})
    with pytest.raises(SparringError, match="trained with seed = 0, not 1"):
        sparring.train(resume=tmp_path, seed=1)
    config = tmp_path / "config.toml"
    config.write_text(config.read_text().replace("decay = 0.95", "decay = 0.5"))
    with pytest.raises(SparringError, match=r"learner.estimator.decay = 0.95, not 0.5"):
        sparring.train(resume=tmp_path)


@pytest.mark.parametrize("name", ["table", "cached trunk"])
def test_evaluating_more_often_does_not_change_training(tiny, tmp_path, name):
    recipe = TABLE if name == "table" else model_recipe(tiny, name)
    never, always = (
        run_contents(sparring.train(recipe, out=tmp_path / str(every), settings={"evaluate.every": every}).path)
        for every in (0, 1)
    )
    assert never["steps"] == always["steps"]
    assert never["weights"].items() <= always["weights"].items()
