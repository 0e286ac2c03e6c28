"""Train a dilemma's recipe with its opponent shaping and with the plain policy gradient, and probe both.

    python benchmarks/dilemmas.py RECIPE [SEED...] [--plot curves.png] [--set KEY=VALUE] [--response N]

The plain run is the same recipe with beta at 0 and no past opponents. Every figure is a reward per round.
"""

import argparse
import tempfile
import time
from pathlib import Path

import sparring
from sparring.core.specs import parse_assignment
from sparring.learn.config import read_recipe


def variants(recipe):
    alone = {"pool.share": 0} if "pool" in recipe else {}
    return {"plain": {"learner.estimator.beta": 0, **alone}, "shaping": {}}


def plot(histories, path):
    from matplotlib.figure import Figure

    figure = Figure((6, 3), layout="constrained")
    axes = figure.subplots()
    for colour, (name, runs) in enumerate(histories.items()):
        for place, history in enumerate(runs):
            rows = [row for row in history if "game/reward_per_round" in row]
            curve = [row["update"] for row in rows], [row["game/reward_per_round"] for row in rows]
            axes.plot(*curve, color=f"C{1 - colour}", linewidth=1, label=None if place else name)
    axes.set(xlabel="update", ylabel="reward per round, in training")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("seeds", nargs="*", type=int, default=[0, 1, 2, 3, 4])
    parser.add_argument("--plot", type=Path, help="draw the curves in this file")
    parser.add_argument("--set", action="append", default=[], help="change a setting of both")
    parser.add_argument("--response", type=int, help="updates for a best response that cannot be computed")
    options = parser.parse_args()
    recipe, histories = read_recipe(options.recipe), {}
    print("| seed | learner | against itself | a greedy bot earns | a best response earns | plays like | seconds |")
    print("|---" * 7 + "|")
    for seed in options.seeds:
        for name, settings in variants(recipe).items():
            with tempfile.TemporaryDirectory() as folder:
                start, settings = time.perf_counter(), dict(map(parse_assignment, options.set)) | settings
                run = sparring.train(options.recipe, out=folder, seed=seed, settings=settings)
                seconds = time.perf_counter() - start
                found = sparring.probe(recipe["game"], run.policy, updates=options.response)
            histories.setdefault(name, []).append(run.history)
            greedy = found.against.get("always-defect") or found.against["always-greedy"]
            figures = " | ".join(f"{x:.2f}" for x in (found.self, greedy.other, found.best_response))
            print(f"| {seed} | {name} | {figures} | {found.resembles or ''} | {seconds:.0f} |", flush=True)
    if options.plot:
        plot(histories, options.plot)


if __name__ == "__main__":
    main()
