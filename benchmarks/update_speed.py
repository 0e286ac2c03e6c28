"""Time one whole update (sampling, gradient and optimiser step) beside TRL's GRPOTrainer.

    python benchmarks/update_speed.py [WORKLOAD...] [--layers 0 4] [--repeats 3] [--device cuda] [--beside CHECKOUT]

Both sides get the same model, LoRA layers, dtype, threads and optimiser, and TRL is fed the very prompts that
Sparring decided on, at the micro-batch that is fastest for it. The two take turns, and the median counts. Each
measurement has a process of its own, so that peak memory can be compared. The floor is the time that the update's
matrix products would take at the rate of a large one.

With --beside, the peer is another checkout of Sparring in place of TRL.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
from pathlib import Path
from statistics import median

from workloads import WORKLOADS

HERE = Path(__file__).parent


def measure(script, checkout=None, **job):
    """Runs a script of this checkout on the installed Sparring, or that of another on its own source."""
    command = [sys.executable, (checkout / "benchmarks" if checkout else HERE) / script]
    env = os.environ | {"PYTHONPATH": str(checkout / "src")} if checkout else None
    done = subprocess.run(command, input=json.dumps(job), text=True, stdout=subprocess.PIPE, check=True, env=env)
    return json.loads(done.stdout.splitlines()[-1])


def spread(timings):
    return f"{median(timings):.3g} ({min(timings):.3g} to {max(timings):.3g})"


def print_row(workload, layers, *cells):
    print("| " + " | ".join(map(str, [workload, f"top {layers}" if layers else "all", *cells])) + " |", flush=True)


def compare_with_checkout(workload, layers, options):
    job, sides = {"workload": workload, "layers": layers, "device": options.device}, (options.beside, None)
    runs = [[measure("sparring_side.py", side, **job)["seconds"] for side in sides] for _ in range(options.repeats)]
    for cache in runs[0][0]:
        theirs, ours = ([seconds[cache] for seconds in side] for side in zip(*runs, strict=True))
        print_row(workload, layers, cache, spread(theirs), spread(ours), f"{median(theirs) / median(ours):.2f}x")


def compare_with_trl(workload, layers, options):
    job, ours, theirs = {"layers": layers, "device": options.device}, [], []
    sizes = options.micro_batches or ([1, 2, 4, 8] if options.device == "cpu" else [8, 16, 32, 64])
    for _ in range(options.repeats):
        ours.append(measure("sparring_side.py", workload=workload, **job))
        same = job | {key: ours[-1][key] for key in ("turns", "dtype")}
        if len(sizes) > 1:
            sizes = [measure("trl_side.py", micro_batches=sorted(sizes), **same)["best"]]
        theirs.append(measure("trl_side.py", micro_batches=sizes, **same))
    trl, floor = [run["seconds"] for run in theirs], median(run["floor"] for run in ours)
    memory = [f"{median(run['peak_gb'] for run in side):.2f}" for side in (theirs, ours)]
    for cache in ours[0]["seconds"]:
        seconds = [run["seconds"][cache] for run in ours]
        times = spread(trl), spread(seconds), f"{median(trl) / median(seconds):.1f}x"
        above = ("-", "-") if cache == "warm" else (f"{floor:.3g}", f"{median(seconds) / floor:.2f}x")
        print_row(workload, layers, cache, sizes[0], *times, *above, *memory)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--layers", nargs="+", type=int, default=[0], help="top layers to adapt; 0 is all")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each side")
    parser.add_argument("--micro-batches", nargs="+", type=int, help="those that TRL chooses from")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--beside", type=Path, help="a checkout of another commit")
    options = parser.parse_args()
    print(platform.platform(), "\n")
    if options.beside:
        columns = "the other, s | this one, s | speed-up"
    else:
        columns = (
            "TRL's micro-batch | TRL, s | Sparring, s | speed-up | floor, s | over the floor | TRL, GB | Sparring, GB"
        )
    print(f"| workload | LoRA layers | trunk cache | {columns} |\n" + "|---" * (columns.count("|") + 4) + "|")
    for layers in options.layers:
        for workload in options.workloads:
            (compare_with_checkout if options.beside else compare_with_trl)(workload, layers, options)


if __name__ == "__main__":
    main()
