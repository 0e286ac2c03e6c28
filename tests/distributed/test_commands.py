import os
import re
import signal
import socket
import subprocess
import sys
import time
import tomllib
from importlib.metadata import version

import psutil
import pytest
import tomli_w
from packaging.requirements import Requirement

import sparring
from sparring.distributed.cluster import default_count, resources_per_worker
from sparring.distributed.pool import split
from tests.distributed.helpers import TABLE
from tests.helpers import ROOT, SPARRING, cli_here, run_contents

COMMANDS = [
    "train kuhn-table --out run",
    "compare kuhn-table --vary learner.estimator=mars,grpo --out runs",
    "play kuhn random",
    "eval kuhn random",
    "arena kuhn random cfr --budget 8 --out arena",
    "population rrps random",
    "probe ipd random",
]


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("flag", ["--workers=2", "--cluster=auto"])
def test_without_ray_each_command_says_how_to_install_it(tmp_path, monkeypatch, command, flag):
    monkeypatch.setitem(sys.modules, "ray", None)
    result = cli_here(*command.split(), flag, cwd=tmp_path)
    assert result.returncode == 2
    assert "pip install '.[ray]'" in " ".join(result.stderr.split())
    assert not [*tmp_path.iterdir()]


def test_one_module_uses_rays_private_names_and_the_installed_ray_is_within_the_cap():
    sources = (ROOT / "src").rglob("*.py")
    assert [file.name for file in sources if re.search(r"\bray(\.\w+)*\._|unittest", file.read_text())] == [
        "cluster.py"
    ]
    [ray] = map(
        Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["ray"]
    )
    assert version("ray") in ray.specifier
    assert "1000" not in ray.specifier


def test_without_workers_ray_is_not_needed(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert sparring.play("kuhn", "random", episodes=2).results.outcomes() == {"finished": 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": -1}, "0 or more, not -1"),
        ({"workers": 1.5}, "a whole number"),
        ({"cluster": ""}, "address is empty"),
        ({"cluster": "6379"}, "not a cluster's address"),
        ({"cluster": "ray://127.0.0.1"}, "has to run on one of the cluster's nodes"),
    ],
)
def test_bad_workers_are_refused(options, message):
    with pytest.raises(sparring.SparringError, match=message):
        sparring.play("kuhn", "random", **options)


def test_a_cluster_that_does_not_answer_is_reported_before_a_run_is_replaced(tmp_path):
    before = run_contents(sparring.train(TABLE, out=tmp_path).path)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(sparring.SparringError, match="No Ray cluster answers at"):
            sparring.train(TABLE, out=tmp_path, seed=1, force=True, cluster=f"127.0.0.1:{deaf.getsockname()[1]}")
    assert run_contents(tmp_path) == before


def test_auto_takes_only_an_address_that_was_recorded(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with pytest.raises(sparring.SparringError, match="`ray start` has not been run"):
        sparring.play("kuhn", "random", cluster="auto")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", address := f"127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(sparring.SparringError, match=f"No Ray cluster answers at {address}"):
            sparring.play("kuhn", "random", cluster="auto")


@pytest.mark.slow
def test_a_run_with_one_worker_saves_at_ctrl_c_leaves_no_process_and_resumes_without(tmp_path):
    (tmp_path / "long.toml").write_text(tomli_w.dumps(TABLE | {"updates": 100_000, "evaluate": {"every": 0}}))
    run, command = tmp_path / "run", [*SPARRING, "train", "long.toml", "--out", "run", "--workers", "1"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        while process.poll() is None and len([*run.glob("steps/*.parquet")]) < 2:
            time.sleep(0.02)
        started = psutil.Process(process.pid).children(recursive=True)
        assert sum(child.name().startswith("ray::Worker") for child in started) == 1
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        said = process.communicate()[1]
    assert process.returncode == 130
    assert "Saved update" in said
    assert "Traceback" not in said
    _, left = psutil.wait_procs(started, timeout=20)
    assert not [child for child in left if child.status() != psutil.STATUS_ZOMBIE]
    assert "workers" not in (run / "config.toml").read_text()

    settings = {"updates": len(run_contents(run)["metrics"]) + 1}
    sparring.train(resume=run, settings=settings)
    ours = run_contents(run)
    theirs = run_contents(sparring.train(tmp_path / "long.toml", out=tmp_path / "alone", settings=settings).path)
    assert (ours["metrics"], ours["steps"]) == (theirs["metrics"], theirs["steps"])
    assert ours["weights"].items() >= theirs["weights"].items()


@pytest.mark.parametrize(
    ("nodes", "workers", "cpus", "gpus"),
    [
        ([{"CPU": 8}], 2, 4, 0),
        ([{"CPU": 8}, {"CPU": 3}], 3, 3, 0),
        ([{"CPU": 2}], 5, 1, 0),
        ([{"CPU": 64}, {"CPU": 8, "GPU": 2}], 2, 4, 1),
        ([{"CPU": 9, "GPU": 1}], 3, 3, 0.3333),
    ],
)
def test_workers_share_out_a_cluster(nodes, workers, cpus, gpus):
    assert resources_per_worker(nodes, workers) == {"num_cpus": cpus, "num_gpus": gpus}


def test_a_cluster_gets_a_worker_for_each_gpu_or_else_each_cpu():
    assert default_count([{"CPU": 8.0}, {"CPU": 4.0}]) == 12
    assert default_count([{"CPU": 8.0}, {"CPU": 4.0, "GPU": 2.0}]) == 2


def test_chunks_hold_whole_groups():
    groups = [[index, index + 8] for index in range(8)]
    assert [*split(groups, 3, evenly=True)] == [[0, 1, 2, 8, 9, 10], [3, 4, 5, 11, 12, 13], [6, 7, 14, 15]]
    assert [len(chunk) // 2 for chunk in split(groups, 2, evenly=False)] == [2, 2, 1, 1, 1, 1]
