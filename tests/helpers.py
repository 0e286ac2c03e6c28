import io
import json
import logging
import os
import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from math import ceil
from pathlib import Path
from time import process_time
from unittest import mock

import pytest

from sparring import Decision, Steps
from sparring.cli import main
from sparring.core import registry
from sparring.core.io import read_toml
from sparring.core.specs import flatten

ROOT = Path(__file__).parent.parent
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_THE_MAZE = ["maze-lm", "dapo", "steppo", "turn-ppo", "vl-dac", "vapo", "canopy", "off-policy-grpo"]  # with a model
WITH_A_CHAT = ["tool-lm", "phantom-lm", "tool-4b", "tool-8b", "mars-generalist"]
RECIPES = {name: flatten(read_toml(path)) for name, path in registry.recipes().items()}
_POLICIES = {name: keys.get("policy.kind", keys.get("policy", "")) for name, keys in RECIPES.items()}
WITH_A_NETWORK = [name for name, policy in _POLICIES.items() if "network" in policy or policy == "composed"]
WITH_A_Q_TABLE = [name for name, policy in _POLICIES.items() if policy == "q-table"]
FROM_DATA = [name for name, keys in RECIPES.items() if "-lm" in name and "data.policy" in keys]
STEERED = [name for name, keys in RECIPES.items() if "policy.base" in keys or "policy.base.kind" in keys]
SHORT_GAMES = {  # for tests that play every game many times
    "liars-dice": "liars-dice(sides=3)",
    "rrps": "rrps(rounds=5, recall=2)",
    "mini-gems": "mini-gems(ticks=5)",
    "gems": "gems(size=3, ticks=5)",
    "ipd": "ipd(rounds=3)",
    "coin-game": "coin-game(rounds=4)",
    "split": "split(rounds=3)",
    "trust-and-split": "trust-and-split(rounds=3)",
    "negotiation": "negotiation(players=3, options=[3, 4], blocks=1, table_seed=0)",
    "commons": "commons(players=3, rounds=2, amounts=[0, 10, 50])",
    "red-black": "red-black(team_size=1, multipliers=[1, 3])",
    "auction": "auction(players=2, rounds=2)",
    "split-maze": "split-maze(turns=8)",
    "group-guess": "group-guess(players=2, highest=2, rounds=4)",
    "shared-arms": "shared-arms(rounds=4)",
    "consult": "consult(rounds=3)",
    "bazaar-crash": "bazaar-crash(rounds=3)",
    "bazaar-lemons": "bazaar-lemons(rounds=2, buyers=3)",
}
SPARRING = [sys.executable, "-m", "sparring"]


def reference_file(name):
    """Other projects' logs and published tables, which are not ours to ship. They are kept beside the checkout."""
    if not (path := ROOT.parent / "shared" / "reference" / name).exists():
        pytest.skip("no copy of this published data")
    return path


def reference_cases(name):
    """Inputs with the values that another project's code gives for them."""
    return json.loads((ROOT / f"tests/reference/{name}.json").read_text())["cases"]


def shortened(recipe):
    """Settings under which a recipe for a network takes a moment."""
    keys, learner = RECIPES[recipe], RECIPES[recipe].get("learner.kind")
    fields = registry.parse("learner", learner or keys.get("learner", "policy-gradient"))[0].__dataclass_fields__
    small = {"gradient_steps": 2, "epochs": 2, "warmup": 4, "critic_warmup": 1, "batch_size": 16, "buffer": 50}
    small |= {"offline_updates": 1, "successor_updates": 1, "encoder_steps": 2}
    settings = {f"learner.{key}": value for key, value in small.items() if key in fields}
    settings |= {"data.episodes": 4} if "data.policy" in keys else {}
    return settings | {"updates": 2, "episodes": 2 if "segment" in keys else 6, "evaluate.episodes": 2, "max_turns": 24}


def make_steps(episodes, **columns):
    """One list of rewards for each episode. Each other column has one value for each episode."""
    return Steps(
        [
            {"episode": index, "reward": reward, **{name: values[index] for name, values in columns.items()}}
            for index, rewards in enumerate(episodes)
            for reward in rewards
        ]
    )


def cli(*arguments, **options):
    return subprocess.run([*SPARRING, *map(str, arguments)], capture_output=True, text=True, **options)


def launch(*arguments, **options):
    """Start `accelerate launch` on the CPU and on loopback, at a port that is free, with no saved configuration."""
    command = [sys.executable, "-m", "accelerate.commands.launch", "--main_process_port=0", *map(str, arguments)]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": loopback, "HF_HOME": str(Path.cwd() / "hf")}
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def finished(process):
    try:
        out, err = process.communicate(timeout=900)
    finally:
        process.terminate()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def cli_here(*arguments, cwd="."):
    """As `cli`, but in this process, which spares the imports."""
    out, err, code = io.StringIO(), io.StringIO(), 0
    with pytest.MonkeyPatch.context() as patch, chdir(cwd), redirect_stdout(out), redirect_stderr(err):
        patch.setattr(sys, "argv", ["sparring", *map(str, arguments)])
        patch.setattr(logging.getLogger("sparring"), "handlers", [])
        try:
            main()
        except SystemExit as stop:
            code = stop.code
    return subprocess.CompletedProcess(arguments, code, out.getvalue(), err.getvalue())


def cli_capped(arguments, cwd, memory, seconds):
    """As `cli_here`, for a child process: it keeps the cap on its bytes, and is killed after so much more CPU time."""
    import resource

    until = ceil(process_time()) + seconds
    resource.setrlimit(resource.RLIMIT_CPU, (until, resource.getrlimit(resource.RLIMIT_CPU)[1]))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    with mock.patch.dict(os.environ):  # undoes what --limit sets
        return cli_here(*arguments, cwd=cwd)


class Script:
    """Plays the listed actions in order, whichever seat asks, and remembers what it was asked."""

    def __init__(self, *moves):
        self.moves, self.requests = iter(moves), []

    def act(self, requests):
        self.requests += requests
        return [Decision(next(self.moves)) for _ in requests]


def run_contents(path):
    """All that a run has learnt and logged, in a form that can be compared."""
    path = Path(path)
    weights = [p for p in path.glob("checkpoints/**/*") if p.suffix == ".safetensors" or p.name == "logits.json"]
    return {
        "metrics": (path / "metrics.jsonl").read_text().splitlines(),
        "steps": {p.name: Steps.read(p).rows() for p in path.glob("steps/*")},
        "evaluations": {p.name: Steps.read(p).rows() for p in path.glob("evaluations/*")},
        "weights": {str(p.relative_to(path)): p.read_bytes() for p in weights},
    }
