"""The benchmarks reach into private parts, so they would rot unseen. Here they run on a tiny model, untimed."""

import runpy
import subprocess
import sys

import pytest

from tests.helpers import ROOT

FORKING = ("api_concurrency.py", "rating_speed.py", "library_coverage.py")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("update_speed.py kuhn --layers 4 --repeats 1", "| kuhn | top 4 | warm |"),
        ("update_speed.py nothing-shared --layers 0 --repeats 1", "| nothing-shared | all | none |"),
        ("contributions.py kuhn free-text", "| + trunk cache |"),
        ("credit_speed.py 1000", "as fast as a plain loop"),
        ("which_estimator.py table --small", "| `oracle` |"),
        ("which_estimator.py model --small", "| `gigpo` |"),
        ("library_coverage.py gym --max-turns 20", "| gym | 6 | 6 | 0 | 0 | 0 |"),
        ("api_concurrency.py --episodes 2 --latency 0.01 --repeats 1", "times as fast"),
        ("active_evaluation.py mallows:0.3 plackett-luce --seeds 2 --rounds 20 --plot c.png", "| UCB | 0."),
        ("dilemmas.py ipd-table 0 --set updates=1 --plot c.png", "| 0 | aligned | 2."),
        ("rating_coverage.py --trials 1", "named the wrong agent"),
        ("rating_speed.py --matches 1000 --agents 5 --many-agents 20", "20 intervals"),
        ("rrps.py bots bots.csv --episodes 2 --throws 5", "0 of 172 episodes changed"),
        ("rrps.py score bot:rockbot --episodes 2 --throws 5", "| bot:rockbot | test |"),
        ("markets.py scripted trained --small", "| trained, over seeds |"),
        ("varying_teams.py resource spread --small", "| spread, 6 agents |"),
        ("learning.py short.toml 0", "exploitability: 0.4583 -> "),
    ],
)
def test_a_benchmark_runs(tiny, tmp_path, monkeypatch, capfd, command, expected):
    (tmp_path / "short.toml").write_text('game = "kuhn"\npolicy = "trainable-table"\nupdates = 2')
    (tmp_path / "bots.csv").write_text("agent,rockbot,copybot\nrockbot,0,-999\ncopybot,999,0")
    script, *arguments = command.split()
    monkeypatch.setenv("BENCHMARK_MODEL", tiny("deep-llama"))
    monkeypatch.chdir(tmp_path)
    if script in FORKING:
        subprocess.run([sys.executable, ROOT / "benchmarks" / script, *arguments], check=True)
    else:  # a new process would spend most of its time on imports
        monkeypatch.syspath_prepend(ROOT / "benchmarks")
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(ROOT / "benchmarks" / script), run_name="__main__")
    assert expected in capfd.readouterr().out
