"""Return against calls of the base, for each way to steer a random walker through the maze.

    python benchmarks/steering.py [--plot FILE.png] [--small]

Beside each is the best of so many whole episodes, by their true return, as cost the same calls on average.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import sparring

GAME, BASE, MOST_RETRIES = "maze", "random", 64
TRAINED = ("step-q", "qlass", "digi-q", "mc-value")


def methods(runs):
    """Each method's settings, from the cheapest on."""
    scorers = {name: runs[name] for name in TRAINED[:3]} | {name: name for name in ("majority", "exact-q")}
    scorers |= {"soft-self-consistency": "soft-self-consistency", "progress-advantage": runs["progress-advantage"]}
    found = {
        f"best-of-n, {name}": [{"kind": "best-of-n", "scorer": x, "n": n} for n in (2, 5, 10)]
        for name, x in scorers.items()
    }
    valued = {"scorer": runs["mc-value"]}
    found["particles, mc-value"] = [{"kind": "particles", **valued, "n": n} for n in (2, 5, 10)]
    found["tree-search, mc-value"] = [
        {"kind": "tree-search", **valued, "worlds": 1, "iterations": n} for n in (1, 3, 10)
    ]
    return found


def train_scorers(folder, seed, small):
    """Their folders. It prints what each took of the base."""
    runs, brief = {}, {"updates": 1, "episodes": 8} if small else {}
    print("| scorer | calls of the base in training |\n|---|---|")
    for name in (*TRAINED, "table"):
        logged = {"data.episodes": 8} if small and name in ("digi-q", "mc-value") else {}
        run = sparring.train(
            f"maze-{name}", out=folder / name, seed=seed, settings=brief | logged | {"evaluate.every": 0}
        )
        calls = sum(row.get("calls", row.get("decisions", 0)) for row in run.history)
        calls += len(sparring.Steps.read(data)) if (data := run.path / "data.parquet").exists() else 0
        print(f"| `maze-{name}` | {calls:,} |")
        runs[name] = str(run.path)
    return runs | {"progress-advantage": f"progress-advantage:{runs['table']}"}


def retries(episodes, seed):
    """The calls and the return of the best of 1, 2, ... episodes from the same start."""
    results = sparring.play(GAME, BASE, episodes=episodes * MOST_RETRIES, group_size=MOST_RETRIES, seed=seed).results
    calls, returns = (results[name].reshape(episodes, MOST_RETRIES) for name in ("decisions", "return"))
    orders = np.concatenate([np.roll(returns, shift, 1) for shift in range(MOST_RETRIES)])  # each comes first once
    return calls.mean() * np.arange(1, MOST_RETRIES + 1), np.maximum.accumulate(orders, 1).mean(0)


def measured(settings, episodes, seed):
    results = sparring.play(GAME, {"base": BASE, **settings}, episodes=episodes, seed=seed).results
    return results["calls"].mean(), results.mean_return(), results.standard_error()


def plot(path, retried, curves):
    figure = Figure(figsize=(7.5, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(*retried, "k--", label="best of whole episodes")
    axes.plot(retried[0][0], retried[1][0], "ks", label="plain sampling")
    for name, points in curves.items():
        axes.errorbar(*zip(*points, strict=True), marker=".", linewidth=1, label=name)
    axes.set(xscale="log", xlabel="calls of the base in an episode", ylabel="chance of finding the exit", xlim=(8, 250))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--small", action="store_true", help="only show that it runs")
    options = parser.parse_args()
    episodes = 2 if options.small else 400
    with tempfile.TemporaryDirectory() as folder:
        runs, retried = train_scorers(Path(folder), options.seed, options.small), retries(episodes, options.seed)
        curves = {name: [measured(x, episodes, options.seed) for x in sizes] for name, sizes in methods(runs).items()}
    print("\n| method | calls: return (whole episodes) | | |\n|---|---|---|---|")
    print(f"| plain sampling | {retried[0][0]:.0f}: {retried[1][0]:.2f} | | |")
    for name, points in curves.items():
        cells = [f"{calls:.0f}: {mean:.2f} ({np.interp(calls, *retried):.2f})" for calls, mean, _ in points]
        print(f"| {name} | {' | '.join(cells)} |")
    if options.plot:
        plot(options.plot, retried, curves)


if __name__ == "__main__":
    main()
