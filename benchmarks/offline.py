"""The figures of docs/results/networks.md: IQL against cloning, RIQL on a corrupted log, going on online, and FQL.

    python benchmarks/offline.py mixed corrupted online modes [--seeds 5] [--small]

Each ± is a 95% interval over seeds. A seed gives every learner the same log, so differences are paired.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np

import sparring
from sparring.runs import Run
from sparring.stats import Figure

CLONE = {"kind": "clone", "learning_rate": {"start": 5e-3, "end": 0}, "gradient_steps": 50, "batch_size": 256}
PLAIN_SAC = {"learner.warmup": 0, "learner.critic_warmup": 0, "learner.floor": 0}
SMALL = {"updates": 1, "learner.gradient_steps": 1}


class Trial:
    """One seed. Each part gives a row of figures for each learner."""

    def __init__(self, seed, folder, small):
        self.seed, self.small, self.folder, self.numbers = seed, small, Path(folder), count()
        self.gems, self.offline = sparring.load_game("mini-gems"), cache(self._offline)
        self.log = self.folder / "log.parquet"
        first = self.train(
            "mini-gems-iql", {"updates": 0, "evaluate.every": 0} | ({"data.episodes": 2} if small else {})
        )
        Run(first[0].path).data.rename(self.log)

    def train(self, recipe, settings):
        start, out = time.process_time(), self.folder / str(next(self.numbers))
        run = sparring.train(recipe, out=out, seed=self.seed, settings=settings | (SMALL if self.small else {}))
        return run, time.process_time() - start

    def mixed(self):
        return {"`iql`": self.offline("iql", self.log)[1], "`clone`": self.offline("clone", self.log)[1]}

    def corrupted(self):
        """As in RIQL's paper, three rewards in ten are replaced by uniform draws between -30 and 30."""
        steps, draw, spoilt = sparring.Steps.read(self.log), np.random.default_rng(self.seed), self.folder / "x.parquet"
        rewards = np.where(draw.random(len(steps)) < 0.3, draw.uniform(-30, 30, len(steps)), steps["reward"])
        steps.with_columns({"reward": rewards}).write(spoilt)
        logs = {"corrupted": spoilt, "clean": self.log}
        return {f"`{kind}`, {name}": self.offline(kind, logs[name])[1] for name in logs for kind in ("riql", "iql")}

    def online(self):
        start = {"policy": str(self.offline("iql", self.log)[0].path)}
        variants = {"`porl` from `iql`": start, "`sac` from `iql`": start | PLAIN_SAC, "`sac` from scratch": PLAIN_SAC}
        rows = {}
        for name, settings in variants.items():
            run, seconds = self.train("mini-gems-porl", settings)
            scores = [row["score"] for row in run.history if "score" in row]
            rows[name] = {"first": scores[0], "lowest": min(scores), "last": scores[-1], "CPU seconds": seconds}
        return rows

    def modes(self):
        rows, episodes = {}, 4 if self.small else 2000
        for name, settings in {
            "`fql`": {},
            "`iql`": {"learner.kind": "iql", "policy": "network", "updates": 6},
        }.items():
            run, seconds = self.train("two-modes-fql", settings | {"evaluate.every": 0, "data.episodes": episodes})
            steps = sparring.play("two-modes", run.path, episodes=episodes, seed=self.seed).steps
            right = np.mean([move > 0 for [move] in steps["action"]])
            rows[name] = {"through a gap": steps["reward"].mean(), "to the right": right, "CPU seconds": seconds}
        return rows

    def _offline(self, kind, log):
        learner = {"learner": CLONE} if kind == "clone" else {"learner.kind": kind}
        run, seconds = self.train("mini-gems-iql", learner | {"data": log, "evaluate.every": 0})
        return run, {"sampled": self._judged(run, 1), "likeliest move": self._judged(run, 0), "CPU seconds": seconds}

    def _judged(self, run, temperature):
        def probabilities(agent, views):
            return run.policy.probabilities([sparring.Request(view=view, agent=agent) for view in views])

        with run.policy.exploring(temperature):
            return self.gems.exact_metrics(probabilities)["normalized_return"]


def show(part, trials):
    rows = {name: {key: Figure.of(x[name][key] for x in trials) for key in row} for name, row in trials[0].items()}
    (first, own), (second, other), *_ = rows.items()
    rows[f"{first} minus {second}"] = {key: own[key].minus(other[key]) for key in own}
    print("\n|", " | ".join([part, *own]), "|\n" + "|---" * (1 + len(own)) + "|")
    for name, row in rows.items():
        cells = [f"{x.mean:.2f}" + ("" if x.high is None else f" ± {x.high - x.mean:.2f}") for x in row.values()]
        print("|", " | ".join([name, *cells]), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["mixed", "corrupted", "online", "modes"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0, help="the recipes were chosen on seeds from 100 on")
    parser.add_argument("--small", action="store_true", help="only to see that it runs")
    options, results = parser.parse_args(), defaultdict(list)
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        with tempfile.TemporaryDirectory() as folder:
            trial = Trial(seed, folder, options.small)
            for part in dict.fromkeys(options.parts):
                results[part].append(getattr(trial, part)())
    for part, trials in results.items():
        show(part, trials)


if __name__ == "__main__":
    main()
