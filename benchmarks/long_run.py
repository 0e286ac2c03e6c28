"""Memory and disk over a run that is ten times its recipe's length: python benchmarks/long_run.py kuhn-table"""

import argparse
import tempfile
from pathlib import Path

import psutil

import sparring
from sparring.core.specs import parse_assignment
from sparring.learn.config import configure, read_recipe

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("recipe")
parser.add_argument("--times", type=int, default=10)
parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
arguments = parser.parse_args()
settings = dict(map(parse_assignment, arguments.set))
usual = configure(read_recipe(arguments.recipe), settings, arguments.recipe).updates


def measure(row, updates):
    if row["update"] and row["update"] % usual == 0:
        memory = psutil.Process().memory_info().rss
        disk = sum(file.stat().st_size for file in run.rglob("*") if file.is_file())
        counts = " | ".join(str(len([*run.glob(f"{name}/*")])) for name in ("checkpoints", "steps"))
        print(f"| {row['update']} | {memory / 1e6:.0f} | {disk / 1e6:.1f} | {counts} |", flush=True)


print("| update | memory, MB | disk, MB | checkpoints | step files |\n|---|---|---|---|---|")
with tempfile.TemporaryDirectory() as folder:
    run = Path(folder, "run")
    sparring.train(
        arguments.recipe, out=run, settings=settings | {"updates": usual * arguments.times}, progress=measure
    )
