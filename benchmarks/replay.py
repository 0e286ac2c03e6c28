"""Each recipe that replays past episodes, beside the same recipe without what its method adds.

python benchmarks/replay.py [RECIPE ...] [--seeds 0 1 2 3 4] [--small]
"""

import argparse
import tempfile
from statistics import fmean

import sparring
from sparring.runs import Run
from sparring.stats import student

BASELINES = {
    "r3": ("no `[replay]`", {"replay": None}),
    "rapo": ("no `[replay]`", {"replay": None}),
    "a3t": ("`grpo`, 64 episodes", {"replay": None, "learner.estimator": "grpo", "episodes": 64}),
    "digirl": ("no filter on steps", {"learner.estimator": "digirl(margin=-9)"}),
    "targeted-acquisition": ("no queries", {"roles.partner.learner.every": 10**6}),
}
SMALL = {"updates": 2, "evaluate.episodes": 2}


def outcome(recipe, settings):
    """The last evaluation's return, and how many episodes training has played."""
    with tempfile.TemporaryDirectory() as folder:
        run = sparring.train(recipe, out=folder, settings={"steps_every": 0, **settings})
        episodes = Run(run.path).config()["episodes"]
    played = sum(episodes + row.get("replay/tries", 0) + row.get("queries", 0) for row in run.history[1:])
    return run.metrics.get("vs_bot:people/return/proposer", run.metrics["score"]), played


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(BASELINES))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args()
    seeds, common = ((0, 1), SMALL) if options.small else (options.seeds, {})
    print("| recipe | return | episodes | baseline | its return | its episodes | gain |\n" + "|---" * 7 + "|")
    for recipe in options.recipes:
        label, changes = BASELINES[recipe]
        ours, plain = ([outcome(recipe, common | x | {"seed": seed}) for seed in seeds] for x in ({}, changes))
        gain = student([a - b for (a, _), (b, _) in zip(ours, plain, strict=True)])
        first, second = (f"{fmean(x for x, _ in y):.3f} | {fmean(n for _, n in y):,.0f}" for y in (ours, plain))
        print(f"| `{recipe}` | {first} | {label} | {second} | {gain} |", flush=True)


if __name__ == "__main__":
    main()
