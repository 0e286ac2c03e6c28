"""Train the learners for teams on several seeds.

    python benchmarks/teams.py {two-step,penalty,trap,spread,logs}... [--seeds 0 1 2] [--keep FOLDER] [--small]

two-step, penalty: the values that were fitted under random play, and the exact return of greedy play.
trap: where HASAC ends at each temperature, from a habit of A, beside the exact alternating answer.
spread: MAPPO, QMIX and random play on the same fresh episodes. logs: CFCQL on a log of that MAPPO.
"""

import argparse
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
import torch
from scipy.special import softmax

import sparring
from sparring.learn.build import build_trainer
from sparring.learn.config import configure, read_recipe
from sparring.runs import Run

SPREAD = read_recipe("spread-qmix")["game"]
HABIT = np.array([0.6, 0.2, 0.2])
FROM_LOGS = {
    "game": SPREAD,
    "policy": "network",
    "updates": 40,
    "evaluate": {"every": 0},
    "learner": {"kind": "cfcql", "gamma": 0.9, "n_step": 3, "batch_size": 128, "target_rate": 0.02},
}


def train(options, recipe, name, seed, settings=None):
    """The run, and its CPU seconds."""
    start, out = time.process_time(), options.keep / f"{name}-{seed}"
    small = {"updates": 0, "evaluate.episodes": 1, "max_turns": 6} if options.small else {}
    run = sparring.train(recipe, out=out, seed=seed, settings=(settings or {}) | small, force=True)
    return run, time.process_time() - start


@torch.no_grad()
def fitted(run, features):
    """The team's value of each pair of actions, where both agents see these features."""
    folder, seen = Run(run.path), torch.tensor([[features] * 2], dtype=torch.float32)
    learner = build_trainer(configure(folder.config(), {}, ""), folder.checkpoint()).roles.trained[0].learner
    first, second = learner.policy.module(seen, torch.tensor([[0, 1]]))[0, 0]
    return learner.mix(torch.cartesian_prod(first, second)[None], seen.flatten(1)).view(len(first), -1).numpy()


def row(*cells):
    shown = (", ".join(f"{x:.3f}" for x in cell.flat) if isinstance(cell, np.ndarray) else cell for cell in cells)
    print("|", " | ".join(map(str, shown)), "|", flush=True)


def heading(*names):
    print()
    row(*names)
    row(*["---"] * len(names))


def two_step(options):
    heading("learner", "seed", "first step: A, B", "game B", "return", "CPU s")
    for learner, seed in product(("vdn", "qmix", "cfcql"), options.seeds):
        run, seconds = train(options, f"two-step-{learner}", f"two-step-{learner}", seed)
        tables = fitted(run, [1, 0, 0]).mean(1), fitted(run, [0, 0, 1])
        row(learner, seed, *tables, f"{run.metrics['score']:g}", f"{seconds:.1f}")


def penalty(options):
    heading("penalty", "learner", "seed", "fitted values", "squared error", "return")
    for (cost, learner), seed in product([(12, "vdn"), (12, "qmix"), (20, "qmix")], options.seeds):
        game = sparring.load_game(f"penalty(penalty={cost})")
        run, _ = train(options, f"two-step-{learner}", f"penalty-{cost}-{learner}", seed, {"game": game})
        error = np.square((table := fitted(run, [1])) - game.payoffs).sum()
        row(cost, learner, seed, table, f"{error:.1f}", f"{run.metrics['score']:g}")


def trap(options):
    game, habit = sparring.load_game("trap"), options.keep / "habit"
    policy = sparring.load_policy(read_recipe("trap-hasac")["policy"], game)
    for stack in policy.module.stacks:
        stack.weight0.data.zero_()
        stack.bias0.data[:] = torch.tensor(HABIT).log()
    habit.mkdir(parents=True, exist_ok=True)
    policy.save(habit)
    heading("entropy_coef", "seed", "exact", "player_0", "player_1", "CPU s")
    for alpha, seed in product((1, 5, 10, 15), options.seeds):
        exact, settings = HABIT, {"learner.entropy_coef": alpha, "learner.critic_warmup": 8, "policy.start": str(habit)}
        for _ in range(1000):
            exact = softmax(game.payoffs @ exact / alpha)
        run, seconds = train(options, "trap-hasac", f"trap-{alpha}", seed, settings)
        requests = [sparring.Request(view=game.start(0).view(agent), agent=agent) for agent in game.agents]
        row(alpha, seed, exact, *np.array(run.policy.probabilities(requests)), f"{seconds:.1f}")


def beside_random(options, runs):
    """`runs` has, by learner and seed, a run and its seconds. All play the same episodes, which no run has seen."""
    paths = [str(run.path) for run, _ in runs.values()]
    size = {"tasks": 2, "max_turns": 6} if options.small else {"tasks": 100}
    found = sparring.eval(SPREAD, "random", *paths, **size)
    heading("policy", "seed", "return [95% interval]", "CPU s to train")
    seconds = ["", *(f"{x:.0f}" for _, x in runs.values())]
    for names, score, taken in zip([("random", ""), *runs], found.policies, seconds, strict=True):
        figure = score.mean_return
        row(*names, f"{figure.mean:.1f} [{figure.low:.1f}, {figure.high:.1f}]", taken)


def spread(options):
    cases = product(("mappo", "qmix"), options.seeds)
    beside_random(options, {(x, seed): train(options, f"spread-{x}", f"spread-{x}", seed) for x, seed in cases})


def logs(options):
    if not (teacher := options.keep / f"spread-mappo-{options.seeds[0]}").exists():
        train(options, "spread-mappo", "spread-mappo", options.seeds[0])
    played = sparring.play(SPREAD, str(teacher), episodes=2 if options.small else 200, seed=options.seeds[0])
    print(f"\nThe log's mean return is {np.mean([*played.returns.values()]):.1f}.")
    runs = {}
    for alpha, seed in product((0, 1), options.seeds):
        settings = {"data.path": played.steps, "learner.penalty_coef": alpha}
        runs[f"cfcql(penalty_coef={alpha})", seed] = train(options, FROM_LOGS, f"logs-{alpha}", seed, settings)
    beside_random(options, runs)


def main():
    parts = {"two-step": two_step, "penalty": penalty, "trap": trap, "spread": spread, "logs": logs}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, help="leave the runs in this folder")
    parser.add_argument("--small", action="store_true", help="only show that it runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        options.keep = options.keep or Path(scratch)
        for part in options.parts:
            parts[part](options)


if __name__ == "__main__":
    main()
