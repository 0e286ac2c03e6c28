"""Each method for networks and tables beside the baseline that it claims to beat, for docs/results/baselines.md.

    python benchmarks/baselines.py [GROUP ...] [--only METHOD] [--seeds 0 1 2 3 4] [--small]

A group is a file of benchmarks/claims. Each ± is a 95% interval over the seeds, and differences are paired by seed.
"""

import argparse
import pkgutil
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import torch

from sparring.stats import Figure

HERE = Path(__file__).parent
GROUPS = [module.name for module in pkgutil.iter_modules([str(HERE / "claims")])]


def measured(side, seeds, small):
    values = []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            values.append(float(side(seed, Path(folder), small)))
    return Figure.of(values)


def verdict(difference, lower_is_better):
    if difference.high is None or difference.low <= 0 <= difference.high:
        return "within noise" if any(difference.values) else "the same"
    return "wins" if (difference.mean < 0) == lower_is_better else "**loses**"


def shown(figure):
    return f"{figure.mean:z.3f}" + ("" if figure.high is None else f" ± {figure.high - figure.mean:.3f}")


def row(claim, seeds, small):
    start = time.process_time()
    method, baseline = (measured(side, seeds, small) for side in (claim.run_method, claim.run_baseline))
    difference = method.minus(baseline)
    measure = f"{claim.measure} {'↓' if claim.lower_is_better else '↑'}"
    figures = [*map(shown, (method, baseline, difference)), verdict(difference, claim.lower_is_better)]
    return [claim.method, claim.baseline, claim.game, measure, *figures, f"{time.process_time() - start:.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", default=GROUPS)
    parser.add_argument("--only", default="", help="the claims whose method has this in its name")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--small", action="store_true", help="only show that it runs")
    arguments = parser.parse_args()
    sys.path.append(str(HERE.parent))  # games that exist for one check are kept with the tests
    torch.set_num_threads(1)
    print("| method | baseline | game | measure | method's | baseline's | difference | the method | CPU s |")
    print("|---" * 9 + "|")
    for group in arguments.groups:
        for claim in import_module(f"claims.{group}").CLAIMS:
            if arguments.only in claim.method:
                print(f"| {' | '.join(row(claim, arguments.seeds, arguments.small))} |", flush=True)
