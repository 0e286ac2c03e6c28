"""The benchmarks reach into private parts, so they would rot unseen. Here they run on a tiny model, untimed."""

import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("update_speed.py kuhn --layers 4 --repeats 1", "| kuhn | top 4 | warm |"),
        ("update_speed.py nothing-shared --layers 0 --repeats 1", "| nothing-shared | all | none |"),
        ("contributions.py", "| + trunk cache |"),
        ("credit_speed.py 1000", "as fast as a plain loop"),
        ("which_estimator.py table --small", "| `oracle` |"),
        ("which_estimator.py model --small", "| `gigpo` |"),
        ("library_coverage.py gym --max-turns 20", "| gym | 6 | 6 | 0 | 0 | 0 |"),
        ("api_concurrency.py --episodes 2 --latency 0.01 --repeats 1", "times as fast"),
        ("active_evaluation.py mallows:0.3 plackett-luce --seeds 2 --rounds 20 --plot c.png", "| UCB | 0."),
        ("rating_coverage.py --trials 1", "named the wrong agent"),
        ("rating_speed.py --matches 1000 --agents 5 --many-agents 20", "20 intervals"),
        ("markets.py scripted trained --small", "| trained, over seeds |"),
        ("learning.py short.toml 0", "exploitability: 0.4583 -> "),
    ],
)
def test_a_benchmark_runs(tiny, tmp_path, command, expected):
    (tmp_path / "short.toml").write_text('game = "kuhn"\npolicy = "trainable-table"\nupdates = 2')
    script, *arguments = command.split()
    output = subprocess.check_output(
        [sys.executable, ROOT / "benchmarks" / script, *arguments],
        env=os.environ | {"BENCHMARK_MODEL": tiny("deep-llama")},
        cwd=tmp_path,
        text=True,
    )
    assert expected in output
