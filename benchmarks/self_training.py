"""The figures of docs/results/post-training.md: `optima` against plain rejection sampling, at equal sampled tokens.

    python benchmarks/self_training.py SEED... [--tokens 4000] [--small]

Both train `optima-lm` with the same filter, loss and rate, so they differ only in Optima's terms for length and
fluency. A run stops after the update in which it has sampled so many tokens. It then plays each test task once, at
temperature 0. Each difference is paired by seed, with a 95% interval over the seeds.
"""

import argparse
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from workloads import MODEL

import sparring
from sparring.recipes.running_total import RunningTotal
from sparring.stats import student

GAME = RunningTotal(split="test")
METHODS = {"rejection sampling": "best-of-group(keep=0.7, min_return=0.5)", "optima": "optima"}
SETTINGS = {"policy.model": MODEL, "updates": 1000, "checkpoint_every": 1, "evaluate.every": 0}
SMALL = {"episodes": 2, "group_size": 2, "policy.layers": 1}


class Spent(Exception):
    pass


def trained(out, seed, settings, budget):
    """The checkpoint at which the budget is spent, and the tokens that were sampled by then."""
    sampled = []

    def count(row, updates):
        sampled.append(round(row.get("output_tokens", 0) * row.get("decisions", 0)))
        if sum(sampled) >= budget:
            raise Spent

    with suppress(Spent):
        sparring.train("optima-lm", out=out, seed=seed, settings=settings, progress=count)
    return f"{out}@{len(sampled) - 1}", sum(sampled)


def judged(policy, tasks):
    """The mean score of a conversation, and its mean number of tokens."""
    rows = sparring.play(GAME, {"kind": policy, "temperature": 0, "max_new_tokens": 48}, episodes=tasks).steps.rows()
    assert len({row["task"] for row in rows}) == tasks, "a task was played twice"
    return np.array([sum(row["reward"] for row in rows), sum(len(row["tokens"]) for row in rows)]) / tasks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="+", type=int)
    parser.add_argument("--tokens", type=int, default=4000, help="sampled in each run")
    parser.add_argument("--small", action="store_true", help="only to see that it runs")
    options = parser.parse_args()
    tasks, budget = (2, 1) if options.small else (GAME.task_count, options.tokens)
    print(f"| {tasks} test tasks | tokens sampled | score | tokens in a conversation |\n|---|---|---|---|")
    print("| the start | 0 | {:.3f} | {:.1f} |".format(*judged(f"hf:{MODEL}", tasks)), flush=True)
    gaps = []
    with tempfile.TemporaryDirectory() as folder:
        for seed in options.seeds:
            figures = []
            for name, estimator in METHODS.items():
                settings = SETTINGS | {"learner.estimator": estimator} | (SMALL if options.small else {})
                policy, sampled = trained(Path(folder, f"{name}-{seed}"), seed, settings, budget)
                figures.append(judged(policy, tasks))
                print("| {}, seed {} | {:,} | {:.3f} | {:.1f} |".format(name, seed, sampled, *figures[-1]), flush=True)
            plain, optima = figures
            gaps.append(optima - plain)
    score, tokens = (student(gap) for gap in np.transpose(gaps).tolist())
    print(f"| optima minus rejection sampling | | {score} | {tokens} |")


if __name__ == "__main__":
    main()
