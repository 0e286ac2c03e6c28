"""Time one whole update (sampling, gradient and optimiser step) beside TRL's GRPOTrainer.

    python benchmarks/update_speed.py [WORKLOAD...] [--layers 0 4] [--repeats 1] [--beside CHECKOUT]

Both sides get the same model, LoRA layers, dtype, threads and optimiser, and TRL is fed the very prompts that
Sparring decided on. Each measurement has a process of its own, so that peak memory can be compared.

With --beside, the peer is another checkout of Sparring in place of TRL, and the two take turns.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
from pathlib import Path
from statistics import fmean

from workloads import WORKLOADS

HERE = Path(__file__).parent


def measure(script, checkout=None, **job):
    """Runs a script of this checkout on the installed Sparring, or that of another on its own source."""
    command = [sys.executable, (checkout / "benchmarks" if checkout else HERE) / script]
    env = os.environ | {"PYTHONPATH": str(checkout / "src")} if checkout else None
    done = subprocess.run(command, input=json.dumps(job), text=True, stdout=subprocess.PIPE, check=True, env=env)
    return json.loads(done.stdout.splitlines()[-1])


def compare_with_checkout(checkout, workload, layers, repeats):
    """The best of each side's timings, as noise only ever adds time."""
    seconds = {checkout: {}, None: {}}
    for repeat in range(repeats):
        for side in (None, checkout) if repeat % 2 else (checkout, None):
            measured = measure("sparring_side.py", side, workload=workload, layers=layers, repeats=1)
            for cache, timings in measured["seconds"].items():
                seconds[side].setdefault(cache, []).extend(timings)
    for cache, ours in seconds[None].items():
        theirs = seconds[checkout][cache]
        listed = [", ".join(f"{x:.3g}" for x in timings) for timings in (theirs, ours)]
        cells = [workload, f"top {layers}" if layers else "all", cache, *listed, f"{min(theirs) / min(ours):.2f}x"]
        print("| " + " | ".join(cells) + " |", flush=True)


def compare(workload, layers, repeats, micro_batch):
    ours = measure("sparring_side.py", workload=workload, layers=layers, repeats=repeats)
    theirs = measure("trl_side.py", layers=layers, batches=ours["batches"], micro_batch=micro_batch, **ours["reply"])
    for cache, seconds in ours["seconds"].items():
        cells = [
            workload,
            f"top {layers}" if layers else "all",
            cache,
            f"{fmean(theirs['seconds']):.1f}",
            f"{fmean(seconds):.2f}",
            f"{sum(theirs['seconds']) / sum(seconds):.1f}x",
            f"{theirs['peak_gb']:.2f}",
            f"{ours['peak_gb']:.2f}",
        ]
        print("| " + " | ".join(cells) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--layers", nargs="+", type=int, default=[0, 4], help="top layers to adapt; 0 is all")
    parser.add_argument("--repeats", type=int, default=1, help="updates timed, after a small one to warm up")
    parser.add_argument("--micro-batch", type=int, default=8, help="rows in one of TRL's training passes")
    parser.add_argument("--beside", type=Path, help="a checkout of another commit")
    options = parser.parse_args()
    print(platform.platform(), "\n")
    if options.beside:
        print("| workload | LoRA layers | trunk cache | the other, s | this one, s | speed-up |\n" + "|---" * 6 + "|")
    else:
        print("| workload | LoRA layers | trunk cache | TRL, s | Sparring, s | speed-up | TRL, GB | Sparring, GB |")
        print("|---" * 8 + "|")
    for layers in options.layers:
        for workload in options.workloads:
            if options.beside:
                compare_with_checkout(options.beside, workload, layers, options.repeats)
            else:
                compare(workload, layers, options.repeats, options.micro_batch)


if __name__ == "__main__":
    main()
