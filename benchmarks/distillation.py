"""The figures of docs/results/post-training.md: SmolLM2-360M-Instruct teaches the 135M model a running total.

    python benchmarks/distillation.py SEED... [--privileged] [--keep FOLDER] [--small]

It trains `distill-lm`, which reads no reward, on each seed, and takes the last checkpoint. Every model then plays each
test task once, at temperature 0, so a student gains nothing by merely sampling less widely. It may write twice as much
as in training, so the untrained model loses little by being wordy. Each gain is paired by task, with a 95% interval.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from workloads import MODEL

import sparring
from sparring.recipes.running_total import RunningTotal
from sparring.stats import student

GAME = RunningTotal(split="test")
TEACHER = MODEL.replace("135M", "360M")
SMALL = {"updates": 1, "episodes": 2, "policy.layers": 1}


def scores(policy, tasks):
    """[tasks, 2]: whether each of the two totals was right; and how many replies the token limit cut."""
    greedy = {"kind": policy, "temperature": 0, "max_new_tokens": 48}
    rows = sparring.play(GAME, greedy, episodes=tasks).steps.rows()
    names = sorted({row["task"] for row in rows})
    assert len(names) == tasks, "a task was played twice"
    right = np.zeros((tasks, 2))
    for row in rows:
        right[names.index(row["task"]), row["turn"]] = row["reward"] > 0
    return right, sum(row["invalid"] for row in rows)


def report(name, played, start=None):
    right, cut = played
    gain = "" if start is None else student((right - start[0]).mean(1).tolist())
    first, second = right.mean(0)
    print(f"| {name} | {first:.2f} | {second:.2f} | {cut} | {right.mean():.3f} | {gain} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="+", type=int)
    parser.add_argument("--privileged", action="store_true", help="train `self-distill-lm`, without the larger model")
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    parser.add_argument("--small", action="store_true", help="only to see that it runs")
    options = parser.parse_args()
    tasks = 3 if options.small else GAME.task_count
    recipe, teacher = ("self-distill-lm", {}) if options.privileged else ("distill-lm", {"teacher": f"hf:{TEACHER}"})
    settings = {"policy.model": MODEL, "evaluate.every": 0, **teacher, **(SMALL if options.small else {})}
    print(f"| {tasks} test tasks | first total | second total | replies cut | score | gain over the start |")
    print("|---|---|---|---|---|---|")
    start = scores(f"hf:{MODEL}", tasks)
    report("the student at the start", start)
    with tempfile.TemporaryDirectory() as folder:
        for seed in options.seeds:
            out = (options.keep or Path(folder)) / f"seed-{seed}"
            sparring.train(recipe, out=out, seed=seed, settings=settings)
            report(f"distilled, seed {seed}", scores(str(out), tasks), start)
    if teacher:
        report("the teacher", scores(teacher["teacher"], tasks), start)


if __name__ == "__main__":
    main()
