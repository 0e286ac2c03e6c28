"""Keeps this release's public names, and small folders that it wrote: python -m tests.releases.record"""

import json
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import sparring
from tests.helpers import cli_here, shortened
from tests.releases.surface import surface

BRIEF = {"updates": 2, "episodes": 16, "evaluate.episodes": 4}
NARROW = {"policy.hidden": [4]}
THIN = {"policy.layers": 1, "policy.lora_rank": 1}
RUNS = {
    "table": ("kuhn-table", BRIEF),
    "roles": ("kuhn-table", BRIEF | {"roles.player_1": {}}),
    "pool": ("kuhn-table", BRIEF | {"pool.every": 1}),
    "language-model": ("kuhn-lm", BRIEF | THIN | {"learner.optimizer": "adam", "learner.learning_rate": 1e-3}),
    "segments": ("cartpole-ppo", shortened("cartpole-ppo") | NARROW | {"segment": 4}),
    "replay": ("two-step-qmix", shortened("two-step-qmix") | NARROW),
    "demonstrations": ("mini-gems-mamql", shortened("mini-gems-mamql") | NARROW),
    "q-table": ("stopping-dr-sac", BRIEF),
    "critics": ("mini-gems-idql", shortened("mini-gems-idql") | NARROW),
    "transforms": ("lake-novelty", BRIEF | {"episodes": 2}),
    "curriculum": ("action-curriculum", BRIEF),
    "wrapper": ("seqcomm", shortened("seqcomm") | NARROW),
    "scorer": ("tic-tac-toe-step-q", BRIEF | {"episodes": 2}),
}


def write_folders():
    for name, (recipe, settings) in RUNS.items():
        run = sparring.train(recipe, out=f"runs/{name}", settings=settings)
        (run.path / "report.html").unlink()  # large, and made anew from the rest
    sparring.compare("kuhn-table", vary={"learner.estimator": ["mars"]}, seeds=1, settings=BRIEF, out="comparison")
    sparring.arena("tic-tac-toe", "random", "mcts:2", budget=4, out="arena")
    played = sparring.play("kuhn", "random", episodes=4)
    for suffix in ("parquet", "csv", "jsonl"):
        played.steps.write(f"steps.{suffix}")
    Path("audit.json").write_text(cli_here("audit", "kuhn", "--method", "grpo", "--batches", 20, "--json").stdout)
    Path("rating.json").write_text(cli_here("rate", "arena", "--json").stdout)


def resumed(run):
    """Two updates on, since the optimiser's state shows only in what follows the first."""
    return sparring.train(resume=run, settings={"updates": BRIEF["updates"] + 2}).metrics


def one_per_line(table):
    return "{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items()) + "\n}\n"


if __name__ == "__main__":
    release = Path(__file__).with_name(sparring.__version__)
    release.mkdir()  # what a release has recorded is never written again
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):  # an arena records where it was made
        write_folders()
        shutil.copytree(scratch, release, dirs_exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(release / "runs", Path(scratch, "runs"))
        (release / "resumed.json").write_text(one_per_line({name: resumed(copy / name) for name in RUNS}))
    (release / "surface.json").write_text(one_per_line(surface()))
