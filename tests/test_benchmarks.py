"""The benchmarks reach into private parts, so they would rot unseen. Here they run on a tiny model, untimed."""

import io
import json
import runpy
import subprocess
import sys
from importlib import import_module

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.slow
FORKING = ("api_concurrency.py", "rating_speed.py", "library_coverage.py")


@pytest.fixture(autouse=True)
def small_workloads(tiny, monkeypatch):
    monkeypatch.setenv("BENCHMARK_MODEL", tiny("deep-llama"))
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr("workloads.PROMPT_TOKENS", 60)
    monkeypatch.setattr("workloads.REPLY_TOKENS", 6)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("update_speed.py kuhn --layers 4 --repeats 1 --micro-batches 8", "| kuhn | top 4 | warm | 8 |"),
        (f"update_speed.py kuhn --repeats 1 --beside {ROOT}", "| kuhn | all | none |"),
        ("contributions.py kuhn free-text", "| + trunk cache |"),
        ("credit_speed.py 1000", "as fast as a plain loop"),
        ("which_estimator.py table --small", "| `oracle` |"),
        ("which_estimator.py leduc --small", "| apart | 8 | 0 |"),
        ("which_estimator.py model --small", "| `gigpo` |"),
        ("library_coverage.py gym --max-turns 20", "| gym | 6 | 6 | 0 | 0 | 0 |"),
        ("api_concurrency.py --episodes 2 --latency 0.01 --repeats 1", "times as fast"),
        ("active_evaluation.py mallows:0.3 plackett-luce --seeds 2 --rounds 20 --plot c.png", "| UCB | 0."),
        ("dilemmas.py ipd-table 0 --set updates=1 --plot c.png", "| 0 | shaping | 2."),
        ("dilemmas.py coin-game-loqa 0 --set updates=1 --set episodes=2 --response 0", "| 0 | shaping | "),
        ("offline.py mixed corrupted online modes --seeds 1 --small", "| `fql` minus `iql` |"),
        ("rating_coverage.py --trials 1", "named the wrong agent"),
        ("rating_speed.py --matches 1000 --agents 5 --many-agents 20", "20 intervals"),
        ("rrps.py bots bots.csv --episodes 2 --rounds 5", "0 of 172 episodes changed"),
        ("rrps.py score bot:rockbot --episodes 2 --rounds 5", "| bot:rockbot | test |"),
        ("markets.py scripted trained --small", "| trained, over seeds |"),
        ("markets.py bazaar-crash-lm bazaar-lemons-lm --small", "| no-kl, change |"),
        ("teams.py two-step penalty trap spread logs --small --seeds 0", "| cfcql(penalty_coef=1) | 0 | -"),
        ("varying_teams.py resource spread --small", "| spread, 6 agents |"),
        ("search.py maze kuhn target --small", "| misleading | 0."),
        ("steering.py --small --plot c.png", "| tree-search, mc-value | "),
        ("control.py ppo sac --small", "times as fast"),
        ("baselines.py --small --seeds 0", "| `dqn` | no replay buffer"),
        ("demonstrations.py counts:2 tabular-mamql:2 --small", "| 0.22 | 0.24 | met |"),
        ("language_scorer.py exact served --small", "| `random` | 0.052 |"),
        ("distillation.py 0 --small", "| distilled, seed 0 | 0."),
        ("hints.py table 0 --length 4 --small", "| `actguide` | 1 | "),
        ("hints.py model 0 --length 4 --small", "| GRPO, as many tokens | "),
        ("self_training.py 0 --small", "| optima, seed 0 | "),
        ("outside_agent.py learn 0 --small", "| 0 | 0.00 ["),
        ("replay.py a3t targeted-acquisition --small", "| `a3t` | "),
        ("equilibria.py speed --small --repeats 1 --updates 1", "times as fast"),
        ("equilibria.py curves leduc-table mccfr:kuhn_poker --seeds 0 --small --plot c.png", "poker` | average |"),
        ("generalist.py --games 4 --small", "| `grpo` | 0."),
        ("long_run.py short.toml --times 2", "| 4 | "),
        ("workers.py --budget 6 --iterations 2", "the same 6 games"),
        ("learning.py short.toml 0", "exploitability: 0.4583 -> "),
    ],
)
def test_a_benchmark_runs(tmp_path, monkeypatch, capfd, command, expected):
    (tmp_path / "short.toml").write_text('game = "kuhn"\npolicy = "trainable-table"\nupdates = 2')
    (tmp_path / "bots.csv").write_text("agent,rockbot,copybot\nrockbot,0,-999\ncopybot,999,0")
    script, *arguments = command.split()
    monkeypatch.chdir(tmp_path)
    if script in FORKING:
        subprocess.run([sys.executable, ROOT / "benchmarks" / script, *arguments], check=True)
    else:  # a new process would spend most of its time on imports
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(ROOT / "benchmarks" / script), run_name="__main__")
    assert expected in capfd.readouterr().out


def test_the_endpoint_is_timed_on_the_same_tokens(tiny, capsys):
    """A random model calls no tool, so both sides end with its first reply."""
    import_module("outside_agent").speed(f"hf:{tiny()}(max_new_tokens=2)", 1)
    assert "times as long" in capsys.readouterr().out


@pytest.mark.parametrize("workload", ["nothing-shared", "agent"])
def test_both_sides_of_the_speed_benchmark_write_free_text(monkeypatch, capsys, workload):
    """In this process. The run on Kuhn poker, above, gives each side its own."""

    def measure(script, **job):
        monkeypatch.setattr(sys, "stdin", io.StringIO(json.dumps(job)))
        runpy.run_path(str(ROOT / "benchmarks" / script), run_name="__main__")
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    monkeypatch.setattr("update_speed.measure", measure)
    monkeypatch.setattr(sys, "argv", ["update_speed.py", workload, "--repeats", "1"])
    import_module("update_speed").main()
    assert f"| {workload} | all | none |" in capsys.readouterr().out
