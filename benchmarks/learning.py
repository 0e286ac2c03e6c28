"""Train a recipe on several seeds, and show what it learnt and what that took.

    python benchmarks/learning.py RECIPE [SEED...] [--keep FOLDER]

Each run is the command that a user would type, timed from start to exit.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workloads import gigabytes


def train(recipe, seed, folder):
    start = time.perf_counter()
    command = [sys.executable, "-m", "sparring", "train", recipe, "--seed", str(seed), "--out", folder, "--force"]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"The run with seed {seed} failed.")
    print(f"{recipe}, seed {seed}: {time.perf_counter() - start:.0f} s, {gigabytes(usage):.2f} GB")
    first, *_, last = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    for name in first:
        if "exploitability" in name or "vs_" in name or "eval/" in name:
            print(f"  {name}: {first[name]:.4f} -> {last[name]:.4f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, help="leave the runs in this folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for seed in options.seeds:
            train(options.recipe, seed, (options.keep or Path(scratch)) / f"{Path(options.recipe).stem}-{seed}")


if __name__ == "__main__":
    main()
