"""Time one whole update (sampling, gradient and optimiser step) beside TRL's GRPOTrainer.

    python benchmarks/update_speed.py [WORKLOAD...] [--layers 0 4] [--repeats 1]

Both sides get the same model, LoRA layers, dtype, threads and optimiser, and TRL is fed the very prompts that
Sparring decided on. Each measurement has a process of its own, so that peak memory can be compared.
"""

import argparse
import json
import platform
import subprocess
import sys
from pathlib import Path
from statistics import fmean

from workloads import WORKLOADS

HERE = Path(__file__).parent


def measure(script, **job):
    done = subprocess.run(
        [sys.executable, HERE / script], input=json.dumps(job), text=True, stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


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
    options = parser.parse_args()
    print(platform.platform(), "\n")
    print("| workload | LoRA layers | trunk cache | TRL, s | Sparring, s | speed-up | TRL, GB | Sparring, GB |")
    print("|---" * 8 + "|")
    for layers in options.layers:
        for workload in options.workloads:
            compare(workload, layers, options.repeats, options.micro_batch)


if __name__ == "__main__":
    main()
