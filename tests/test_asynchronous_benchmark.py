"""The benchmark of asynchronous training, on a tiny model and untimed."""

import runpy
import sys

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("simulated --latency 0.01 --updates 3 --repeats 1", "times the updates an hour"),
        ("learning --seeds 0 1 --set updates=2 --set episodes=8", "minus synchronous, mean score: "),
    ],
)
def test_the_benchmark_runs(tiny, monkeypatch, capsys, arguments, expected):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setenv("BENCHMARK_MODEL", tiny("deep-llama"))  # which `workloads` reads once, for all later tests
    monkeypatch.setattr(sys, "argv", ["asynchronous.py", *arguments.split()])
    runpy.run_path(str(ROOT / "benchmarks/asynchronous.py"), run_name="__main__")
    assert expected in capsys.readouterr().out
