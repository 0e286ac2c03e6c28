"""The figures of docs/results/hints.md: hinted methods beside plain GRPO, on a combination lock.

    python benchmarks/hints.py table|model SEED... [--length 12] [--keep FOLDER] [--small]

The score is the exact chance that the policy opens the lock with no help. A method's budget is all that its run played:
probes, hinted episodes and forced moves too. GRPO has the same learner without the hints, and trains until it has used
as much. It is read at its first evaluation from there on, so it never gets less.
"""

import argparse
import tempfile
from math import ceil
from pathlib import Path

import numpy as np
from workloads import MODEL

import sparring
from sparring.runs import Run
from sparring.stats import student

RECIPES = {"table": ["adhint", "actguide"], "model": ["adhint-lm"]}
SETTINGS = {"table": {}, "model": {"policy.model": MODEL}}
PLAIN = {"hints": None, "learner.estimator": "grpo", "graph": False, "steps_every": 0}
# GRPO's episodes are short. With a larger batch, the model spends the same tokens in about as many updates.
BATCH = {"table": {}, "model": {"episodes": 256}}
SMALL = {"updates": 1, "episodes": 8}
LEARNT = 0.5


def spent(run):
    """What it had played by each update: tokens of a language model, or else decisions."""
    rows = Run(run).metrics()
    first = [row.get("decisions", 0) * row.get("output_tokens", 1) for row in rows]
    extra = [row.get("hints/extra_tokens", row.get("hints/extra_decisions", 0)) for row in rows]
    return np.cumsum(first) + np.cumsum(extra)


def evaluations(run):
    """[evaluations, 3]: the update, what had been played by then, and the score."""
    rows = zip(Run(run).metrics(), spent(run), strict=True)
    return np.array([(row["update"], used, row["score"]) for row, used in rows if "score" in row])


def first_reward(run):
    """The first update in which an episode without help opened the lock."""
    return next((str(row["update"]) for row in Run(run).metrics() if row.get("return")), "never")


def until(curve, budget):
    """The evaluations up to the first with that budget used."""
    return curve[: np.searchsorted(curve[:, 1], budget) + 1]


def train(recipe, out, seed, settings, budget=0):
    """The recipe's own updates, and then more until the budget is used. A run that was kept is not made again."""
    if not out.exists():
        sparring.train(recipe, out=out, seed=seed, settings=settings)
    while (used := spent(out))[-1] < budget:
        more = ceil((budget - used[-1]) / (used[-1] - used[-2]))
        sparring.train(resume=out, settings={"updates": len(used) - 1 + more})
    return evaluations(out)


def report(name, curves):
    updates, used, scores = np.array([curve[-1] for curve in curves]).T
    each = ", ".join(f"{score:.3g}" for score in scores)
    learnt = "; ".join(next((f"{x:,.0f}" for _, x, score in curve if score >= LEARNT), "never") for curve in curves)
    print(f"| {name} | {updates.mean():.0f} | {used.mean():,.0f} | {each} | {student(scores.tolist())} | {learnt} |")
    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", choices=RECIPES)
    parser.add_argument("seeds", nargs="+", type=int)
    parser.add_argument("--length", type=int, default=12, help="of the lock")
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    parser.add_argument("--small", action="store_true", help="only to see that it runs")
    options = parser.parse_args()
    recipes, small = RECIPES[options.policy], SMALL if options.small else {}
    settings = SETTINGS[options.policy] | {"game": f"lock(length={options.length})"}
    hinted, plain, rewarded = {recipe: [] for recipe in recipes}, [], []
    with tempfile.TemporaryDirectory() as folder:
        for seed in options.seeds:
            runs = (options.keep or Path(folder)) / f"seed-{seed}"
            for recipe in recipes:
                hinted[recipe].append(train(recipe, runs / recipe, seed, settings | small))
            budget = max(curves[-1][-1, 1] for curves in hinted.values())
            unhinted = settings | PLAIN | BATCH[options.policy] | small
            plain.append(train(recipes[0], runs / "grpo", seed, unhinted, budget))
            rewarded.append(first_reward(runs / "grpo"))
    unit = "tokens" if options.policy == "model" else "decisions"
    print(f"| method | updates | {unit} | score on each seed | mean | {unit} until {LEARNT} |")
    print("|---|---|---|---|---|---|")
    for recipe, curves in hinted.items():
        own = report(f"`{recipe}`", curves)
        equal = [until(other, curve[-1, 1]) for curve, other in zip(curves, plain, strict=True)]
        gains = own - report(f"GRPO, as many {unit}", equal)
        print(f"| the difference | | | | {student(gains.tolist())} | |")
    report("GRPO, as many updates", [curve[curve[:, 0] <= curves[0][-1, 0]] for curve in plain])
    print(f"GRPO's first reward came in update: {', '.join(rewarded)}")


if __name__ == "__main__":
    main()
