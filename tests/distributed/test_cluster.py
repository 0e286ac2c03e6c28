"""A real cluster on this machine. Its nodes cannot read the folder in which the tests work."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest
import ray
from ray.cluster_utils import Cluster

import sparring
from sparring import SparringError
from sparring.distributed.cluster import _init, on_loopback
from sparring.play.executor import EXECUTOR, using_workers
from sparring.runs import Run
from tests.distributed.helpers import TABLE, assert_runs_alike, model_recipe
from tests.helpers import ROOT, run_contents

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cluster")]
FAR = Path(__file__).with_name("far")
QUICK_TO_NOTICE = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}  # that a node has died
READER = """
from pathlib import Path
from sparring import Decision

class Reader:
    def __init__(self, file):
        self.file = file

    def act(self, requests):
        return [Decision(request.view.actions[int(Path(self.file).read_text())]) for request in requests]

def read_unnamed(view):
    return view.actions[int(Path("unnamed.txt").read_text())]
"""


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    shutil.copytree(ROOT / "examples", folder, dirs_exist_ok=True)
    shutil.copy(FAR / "gated.py", folder)
    return folder


@pytest.fixture(scope="module")
def cluster(disk):
    with TemporaryDirectory(prefix="ray", dir="/tmp") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", folder)  # or it would pass for the user's own cluster
        patch.delenv("RAY_ADDRESS", raising=False)
        add_node(cluster := Cluster(), "head", disk, include_dashboard=False, _system_config=QUICK_TO_NOTICE)
        yield cluster
        cluster.shutdown()


def add_node(cluster, name, disk, **options):
    with on_loopback(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(FAR / "startup"), prepend=os.pathsep)
        patch.setenv("DRIVERS_DISK", str(disk))
        patch.setenv("TMPDIR", os.environ["RAY_TMPDIR"])  # a killed worker cannot tidy up
        patch.setenv("NODE", name)
        patch.setattr("ray._private.utils.set_sigterm_handler", lambda handler: None)  # it would outlast the cluster
        return cluster.add_node(num_cpus=1, resources={"TPU": 0}, **options)


@contextmanager
def doomed_node(cluster, disk, signs):
    """A second node. All of its processes are killed once its worker has come to the gate."""

    def kill():
        deadline = time.monotonic() + 280
        while not (signs / "doomed").exists() and not (signs / "over").exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        for process in [raylet, *raylet.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        (signs / "killed").touch()

    node = add_node(cluster, "doomed", disk)
    with ThreadPoolExecutor() as pool:
        killing = pool.submit(kill)
        try:
            yield
        finally:
            (signs / "over").touch()
            killing.result()
            cluster.remove_node(node, allow_graceful=False)
    assert (signs / "doomed").exists()


def gated(disk, signs, after):
    game = {"kind": f"{disk}/gated.py:Gated", "signs": str(signs), "after": after}
    return TABLE | {"game": game, "checkpoint_every": 1, "evaluate": {"episodes": 2}}


def test_killing_a_node_in_mid_run_loses_and_repeats_no_episode(cluster, disk, tmp_path, answered, caplog):
    def arm(row, updates):
        if row["update"] == 2:
            (tmp_path / "armed").touch()

    recipe = gated(disk, tmp_path, after=2)
    with doomed_node(cluster, disk, tmp_path):
        sparring.train(recipe, out=disk / "killed", cluster=cluster.address, progress=arm)
    assert "A worker was lost" in caplog.text
    assert sum(map(len, answered)) == 4 * 32 + 2 * 4  # and two evaluations, of two episodes in each seat

    ours = run_contents(disk / "killed")
    first_turns = [row["episode"] for rows in ours["steps"].values() for row in rows if row["turn"] == 0]
    assert sorted(first_turns) == [*range(4 * 32)]
    assert ours == run_contents(sparring.train(recipe, out=disk / "unbroken").path)


def test_a_comparisons_run_goes_on_from_its_checkpoint_on_another_node(cluster, disk, tmp_path, caplog, capfd):
    (tmp_path / "armed").touch()
    recipe, heard = gated(disk, tmp_path, after=80), []  # in the third update
    options = {"vary": {"learner.estimator": ["mars", "grpo"]}, "seeds": 1}
    with doomed_node(cluster, disk, tmp_path), using_workers(2, cluster.address):
        spread = sparring.compare(recipe, out=disk / "far", progress=lambda row, _: heard.append(row), **options)
    assert "A worker was lost" in caplog.text
    assert "stay in this process" not in caplog.text
    assert not capfd.readouterr().out
    assert sorted(row["update"] for row in heard) == sorted([*range(5)] * 2)

    expected = sparring.compare(recipe, out=disk / "near", **options)
    for ours, theirs in zip(spread.variants, expected.variants, strict=True):
        [far], [near] = ours.runs, theirs.runs
        assert run_contents(far) == run_contents(near)
        page = (far / "report.html").read_text("utf-8")
        assert f"<h1>{ours.name}, seed 0</h1>" in page
        assert '<a href="../../../report.html">' in page
        for run in (far, near):
            assert sparring.train(resume=run, settings={"updates": 5}).metrics["update"] == 5
        assert Run(far).config() == Run(near).config()


def test_models_games_and_data_reach_a_node_that_cannot_read_them(cluster, disk, tiny, monkeypatch, answered):
    monkeypatch.chdir(disk)
    recipe = model_recipe(shutil.copytree(tiny(), disk / "model")) | {"game": "nim.py:Nim"}

    def play():
        return sparring.play("tasks/shop.toml", lambda view: "12", episodes=4).results.rows()

    with using_workers(1, "auto"):
        sparring.train(recipe, out="spread")
        results = play()
        hidden = [str(disk / "nim.py")]
        with pytest.raises(SparringError, match="It is on another machine"):
            sparring.play("kuhn", lambda view: Path(hidden[0]).read_text(), episodes=1)
    assert sum(map(len, answered)) == 3 * 16 + 4
    assert_runs_alike("spread", sparring.train(recipe, out="alone").path)
    assert results == play()


def test_a_comparison_stands_on_a_model_and_a_run_that_the_node_cannot_read(cluster, disk, tiny, answered):
    base = sparring.train(model_recipe(shutil.copytree(tiny(), disk / "base-model")), out=disk / "base").path
    recipe = model_recipe(disk / "base-model") | {"updates": 2, "pool": {"every": 1, "fixed": [str(base)]}}
    options = {"vary": {"learner.learning_rate": [0.01]}, "seeds": 1, "metric": "grad_norm"}
    [far] = sparring.compare(recipe, out=disk / "lm-far", workers=1, cluster=cluster.address, **options).variants
    assert len(answered) == 1
    [near] = sparring.compare(recipe, out=disk / "lm-near", **options).variants
    assert_runs_alike(*far.runs, *near.runs)
    assert not [*Path(os.environ["RAY_TMPDIR"]).glob("sparring-*/**/base-model")]


def test_only_the_files_that_are_named_are_uploaded(cluster, disk, monkeypatch, answered, caplog):
    (project := disk / "project").mkdir()
    monkeypatch.chdir(project)
    for name, text in {"reader.py": READER, "named.txt": "0", "unnamed.txt": "-1", "keys.json": "{}"}.items():
        Path(name).write_text(text)

    def play(policy):
        return sparring.play("kuhn", policy, episodes=4).steps.rows()

    named, unnamed = f"reader.py:Reader(file={project}/named.txt)", "reader.py:read_unnamed"
    with using_workers(1, cluster.address):
        spread = [play(named), play(unnamed)]
        assert {path.name for path in EXECUTOR.get().uploads.files} == {"reader.py", "named.txt"}
    assert sum(map(len, answered)) == 4
    assert f"stay in this process, as they read {project}/unnamed.txt" in caplog.text
    assert spread == [play(named), play(unnamed)]

    with on_loopback():
        _init(cluster.address, runtime_env={"working_dir": "."})
    try:
        with using_workers(1):
            assert play(unnamed) == spread[1]
    finally:
        ray.shutdown()
    assert sum(map(len, answered)) == 8


def test_a_node_with_another_version_is_refused(cluster, monkeypatch):
    monkeypatch.setattr("sparring.distributed.pool._VERSION", "0.0.1")
    with pytest.raises(SparringError, match=f"has Sparring {sparring.__version__}, and this is 0.0.1"):
        sparring.play("kuhn", "random", cluster=cluster.address)
