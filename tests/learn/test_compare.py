import dataclasses
import json
import os
import shutil
import signal
import subprocess
import time
import weakref
from functools import partial

import numpy as np
import pytest

import sparring
from sparring import Interrupted, SparringError
from sparring.core import registry
from sparring.core.specs import parse_alternatives
from sparring.learn import roles
from sparring.stats import Figure
from tests.helpers import SPARRING, cli, cli_here, run_contents

RECIPE = {
    "game": "kuhn",
    "policy": "trainable-table",
    "updates": 4,
    "episodes": 16,
    "group_size": 4,
    "steps_every": 0,
    "learner": {"learning_rate": 0.2},
    "evaluate": {"every": 2},
}
VARY = {"learner.estimator": ["mars", "grpo"]}


def start(out, **options):
    return sparring.compare(RECIPE, **{"vary": VARY, "seeds": 2, "out": out, **options})


def contents(compared):
    """All that a comparison has learnt and concluded, wherever its folder is."""
    variants = [dataclasses.replace(v, runs=[run_contents(run) for run in v.runs]) for v in compared.variants]
    return dataclasses.replace(compared, path=None, variants=variants)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def signal_at(done, number=signal.SIGINT):
    return lambda row, updates: row["done"] == done and os.kill(os.getpid(), number)


@pytest.fixture(scope="module", autouse=True)
def _no_run_reports():
    """Drawing a run's own report takes far longer than training it does here."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sparring.learn.api.write_report", lambda run, games: None)
        yield


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return start(tmp_path_factory.mktemp("unbroken"))


@pytest.fixture
def finished(unbroken, tmp_path):
    return shutil.copytree(unbroken.path, tmp_path / "copy")


@pytest.fixture
def loaded(monkeypatch):
    """A weak reference to each policy that training loads. Loading one while another lives is an error."""
    policies = []

    def recorded(load, *arguments):
        assert not any(earlier() for earlier in policies)
        policies.append(weakref.ref(policy := load(*arguments)))
        return policy

    for name in ("load_policy", "load_own"):
        monkeypatch.setattr(roles, name, partial(recorded, getattr(roles, name)))
    return policies


def test_intervals_are_students():
    estimate = Figure.of([0.4, 0.5, 0.6])
    assert (estimate.low, estimate.mean, estimate.high) == pytest.approx((0.5 - 0.2484, 0.5, 0.5 + 0.2484), abs=1e-4)
    assert Figure.of([0.4]) == Figure(0.4, None, None, 1, [0.4])


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("k=grpo,gigpo(gamma=1,scale=group)", ["grpo", "gigpo(gamma=1,scale=group)"]),
        ("k = 1e-3, {start=1,end=0}, [kuhn,leduc], 'a,b'", [0.001, {"start": 1, "end": 0}, ["kuhn", "leduc"], "a,b"]),
    ],
)
def test_commas_in_brackets_belong_to_a_value(text, values):
    assert parse_alternatives(text) == ("k", values)


def test_each_run_is_what_train_makes(unbroken, tmp_path):
    alone = sparring.train(RECIPE, out=tmp_path, settings={"learner.estimator": "grpo"}, seed=1)
    mars, grpo = unbroken.variants
    assert run_contents(grpo.runs[1]) == run_contents(alone.path)
    assert grpo.final.values[1] == alone.metrics["score"]
    assert len({*mars.final.values, *grpo.final.values}) == 4


def test_figures_and_findings_from_known_curves(tmp_path):
    curves = [
        [[0, 0.5, 0.4], [0, 0.4, 0.5], [0, 0.3, 0.6]],
        [
            [0, 0.1, 0.5],
            [0, 0.6, 0.61],
            [0, 0.2, 0.72],
        ],  # its own interval overlaps the first's; the paired one is clear
        [[0, 0.5, 0.4], [0, 0.4, 0.5], [0, 0.3, 0.6]],
    ]
    for variant, seeds in zip(start(tmp_path, vary={"episodes": [4, 8, 12]}, seeds=3).variants, curves, strict=True):
        for run, curve in zip(variant.runs, seeds, strict=True):
            rows = [{"update": 2 * i, "score": x, "exploitability": x, "entropy": x} for i, x in enumerate(curve)]
            (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    compared = sparring.compare(resume=tmp_path)
    first, second, _ = compared.variants
    assert (first.final.mean, first.final.high, first.average.mean) == pytest.approx((0.5, 0.7484, 0.3), abs=1e-4)
    assert first.curve[2].values == [0.5, 0.4, 0.3]
    assert first.final_difference is None
    assert (second.final_difference.mean, second.final_difference.low) == pytest.approx((0.11, 0.08516), abs=1e-5)
    assert compared.findings == [
        "episodes=8 against episodes=4: better at the end, within noise on average.",
        "episodes=12 against episodes=4: identical at the end, identical on average.",
    ]
    for metric, better, word in [("exploitability", "lower", "worse"), ("entropy", None, "higher")]:
        compared = sparring.compare(resume=tmp_path, metric=metric)
        assert compared.better == better
        assert f"{word} at the end" in compared.findings[0]


def test_a_grid_goes_seed_by_seed_with_one_policy_in_memory(tmp_path, loaded):
    seen = []
    vary = {"learner.estimator.gamma": [1, 0.5], "updates": np.array([1, 2])}
    start(tmp_path, vary=vary, settings={"learner.estimator": "mars"}, seed=7, progress=lambda *a: seen.append(a))
    names = ["gamma=1, updates=1", "gamma=1, updates=2", "gamma=0.5, updates=1", "gamma=0.5, updates=2"]
    assert [(row["seed"], row["variant"]) for row, _ in seen if not row["update"]] == [
        (seed, name) for seed in (7, 8) for name in names
    ]
    assert [(row["done"], total) for row, total in seen if row["update"]] == [(done, 12) for done in range(1, 13)]
    assert len(loaded) == 1 + 8  # one trial serves all four variants


def test_objects_are_stored_by_name(unbroken, tmp_path):
    objects = [registry.build("estimator", name) for name in VARY["learner.estimator"]]
    compared = start(tmp_path, vary={"learner.estimator": objects})
    assert [variant.final for variant in compared.variants] == [variant.final for variant in unbroken.variants]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vary": {"learner.estimator": ["mars", "grpoo"]}}, "estimator=grpoo: Unknown estimator 'grpoo'"),
        ({"vary": {"learner.estimator": ["mars", "mars(gama=1)"]}}, "Did you mean 'gamma'"),
        ({"vary": {"episods": [4, 8]}}, "Did you mean 'episodes'"),
        ({"vary": {"episodes": [4, 6]}}, "episodes=6: .*multiple of group_size"),
        ({"vary": {"game": ["kuhn", "ledoc"]}}, "Did you mean 'leduc'"),
        ({"vary": {"policy": ["trainable-table", "random"]}}, "random cannot be trained"),
        ({"vary": {"policy": ["trainable-table", "hf:a(layrs=1)"]}}, "Did you mean 'layers'"),
        ({"vary": {"policy": ["hf:a", "hf:a(mode=chose)"]}}, "mode: input should be"),
        ({"vary": {"evaluate.opponents": [["random"], ["randm"]]}}, "Did you mean 'random'"),
        ({"vary": {"evaluate.every": [1, 0]}}, "no score to compare"),
        ({"vary": {"policy": [object()]}}, "cannot store policy"),
        ({"vary": {"seed": [1, 2]}}, "same seeds"),
        ({"vary": {"updates": [1, 1]}}, "value 1 twice"),
        ({"vary": {"game": "kuhn"}}, "give a list"),
        ({"vary": {}}, "Say what to compare"),
        ({"settings": {"learner.estimator": "mars"}}, "both set and varied"),
        ({"seeds": 0}, "1 or more"),
    ],
)
def test_bad_settings_are_found_before_anything_is_touched(finished, options, message):
    before = files(finished)
    with pytest.raises(SparringError, match=message):
        start(finished, force=True, **options)
    assert files(finished) == before


@pytest.mark.parametrize(
    ("done", "number", "count"),
    [(5, signal.SIGINT, 1), (5, signal.SIGTERM, 1), (7, signal.SIGTERM, 2), (16, signal.SIGINT, 4)],
    ids=["Ctrl-C", "SIGTERM", "in a run's last update", "in the very last update"],
)
def test_a_stopped_comparison_is_moved_and_resumed(unbroken, tmp_path, loaded, done, number, count):
    command = f"sparring compare --resume '{tmp_path}/first place'"
    with pytest.raises(Interrupted, match=f"^Finished {count} of 4 runs; resume with: {command}$") as stop:
        start(tmp_path / "first place", progress=signal_at(done, number))
    assert stop.value.signal == number
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    loaded.clear()
    resumed = sparring.compare(resume=(tmp_path / "first place").rename(tmp_path / "moved"))
    assert contents(resumed) == contents(unbroken)
    assert len(loaded) == 4 - count


def test_a_kill_at_any_write_is_resumed(tmp_path, finished, monkeypatch):
    """A copy of the folder at each rename is what a kill at that moment would leave. This one replaces another."""
    copies, options = [], {"settings": {"updates": 1}, "seeds": 1, "force": True}

    def after_a_copy(call):
        def wrapped(*arguments):
            copies.append(shutil.copytree(finished, tmp_path / str(len(copies))))
            return call(*arguments)

        return wrapped

    old = contents(sparring.compare(resume=finished))
    with monkeypatch.context() as patch:
        for name in ("replace", "rename"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        new = contents(start(finished, **options))
    assert len(copies) > 15
    for copy in copies:
        resumed = sparring.compare(resume=copy)
        assert contents(resumed) == (new if len(resumed.seeds) == 1 else old)
        assert not list(copy.glob(".*.partial"))


def test_a_resume_may_raise_seeds(unbroken, tmp_path):
    single = start(tmp_path, seeds=1)
    assert (single.variants[1].final_difference.low, single.variants[1].final.high) == (None, None)
    assert "One seed gives no interval" in single.findings[0]
    assert contents(sparring.compare(resume=tmp_path, seeds=2)) == contents(unbroken)
    assert sparring.compare(resume=tmp_path).seeds == [0, 1]


@pytest.mark.parametrize(
    ("options", "edit", "message"),
    [
        ({"seeds": 1}, ("", ""), "not lower it"),
        ({"vary": {"updates": [1, 2]}}, ("", ""), "Another grid needs a new --out"),
        ({"metric": "scor", "seeds": 3}, ("", ""), "Did you mean 'score'"),
        ({}, ('"grpo"', '"role-baseline"'), "was changed after the comparison began"),
        ({}, ('"version": 1', '"version": 2'), "format version 2"),
        ({}, ('"seeds"', '"sides"'), "damaged: seeds"),
    ],
)
def test_a_changed_comparison_is_refused(finished, options, edit, message):
    manifest = finished / "comparison.json"
    manifest.write_text(manifest.read_text().replace(*edit))
    before = files(finished)
    with pytest.raises(SparringError, match=message):
        sparring.compare(resume=finished, **options)
    assert files(finished) == before


def test_a_wrong_metric_stops_after_one_run_and_can_be_corrected(unbroken, tmp_path):
    with pytest.raises(SparringError, match=r"Did you mean 'score'.*sparring compare --resume"):
        start(tmp_path, metric="scor")
    assert len(list(tmp_path.glob("runs/*/*"))) == 1
    assert contents(sparring.compare(resume=tmp_path, metric="score")) == contents(unbroken)


def test_a_failing_run_is_named_with_the_command_for_the_comparison(tmp_path, monkeypatch):
    def full_disk(*arguments):
        raise SparringError("No space.")

    monkeypatch.setattr("sparring.runs.Run.log", full_disk)
    advice = f"What was saved stands; resume with: sparring compare --resume {tmp_path}"
    with pytest.raises(SparringError, match=f"^The variant estimator=mars, seed 0: No space. {advice}$"):
        start(tmp_path)


def test_force_replaces_only_a_comparison(finished, tmp_path):
    [run] = finished.glob("runs/1-*/seed-0")
    (finished / "notes.txt").write_text("mine")
    (tmp_path / "other").mkdir()
    (tmp_path / "other/comparison.json").write_text('{"version": 1}')
    before = files(tmp_path)
    for out, options, message in [
        (finished, {}, "already holds a comparison"),
        (finished, {"force": True, "settings": {"policy": run}}, "--force would delete"),
        (run, {"force": True}, "holds no comparison"),
        (tmp_path / "other", {"force": True}, "holds no comparison"),
        (finished / "notes.txt", {"force": True}, "is a file"),
    ]:
        with pytest.raises(SparringError, match=message):
            start(out, **options)
    assert files(tmp_path) == before
    start(finished, vary={"updates": [1]}, seeds=1, force=True)
    assert list(finished.glob("runs/*/*")) == [finished / "runs/1-updates-1/seed-0"]
    assert (finished / "notes.txt").read_text() == "mine"


@pytest.mark.slow
def test_the_command_is_locked_killed_and_resumed(tmp_path):
    settings = {"updates": 12, "episodes": 16}
    flags = ["--vary", "learner.estimator=mars(gamma=1,by_agent=true),state-baseline", "--seeds", "2"]
    flags += [f"--set={key}={value}" for key, value in settings.items()]
    with subprocess.Popen([*SPARRING, "compare", "kuhn-table", *flags, "--out", tmp_path / "killed"]) as process:
        try:
            while not any(tmp_path.glob("killed/runs/2-*/seed-0/checkpoints/0*")):
                assert process.poll() is None
                time.sleep(0.001)
            with pytest.raises(SparringError, match="Another process is training"):
                sparring.compare(resume=tmp_path / "killed")
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    resumed = json.loads(cli("compare", "--resume", tmp_path / "killed", "--json").stdout)
    vary = {"learner.estimator": ["mars", "state-baseline"]}
    whole = sparring.compare("kuhn-table", vary=vary, seeds=2, settings=settings, out=tmp_path / "whole")
    assert [v["average"] for v in resumed["variants"]] == [dataclasses.asdict(v.average) for v in whole.variants]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("kuhn-table --out c --vary updates=1,,2", "Expected key=value,value"),
        ("kuhn-table --out c --vary updates=1 --vary updates=2", "varied twice"),
        ("kuhn-table --vary updates=1,2", "--out"),
        ("--resume c", "There is no comparison in"),
    ],
)
def test_bad_input_exits_2_with_one_line(tmp_path, command, message):
    done = cli_here("compare", *command.split(), "--json", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr
    assert not list(tmp_path.iterdir())


def test_language_models_share_a_trial_and_leave_memory(tiny, tmp_path, loaded):
    settings = {"policy": f"hf:{tiny()}", "updates": 1}
    compared = start(tmp_path, vary={"policy.lora_rank": [1, 2]}, seeds=1, settings=settings)
    adapters = [variant.runs[0] / "checkpoints/000001/adapter_config.json" for variant in compared.variants]
    assert [json.loads(adapter.read_text())["r"] for adapter in adapters] == [1, 2]
    assert len(loaded) == 1 + 2
