"""PPO on CartPole and SAC on Pendulum, beside Stable-Baselines3 with the same networks, batches and one thread.

    python benchmarks/control.py ppo sac

The settings are those of our recipes, which take them from Stable-Baselines3's own tuned ones, except that we tuned
cartpole-ppo-fast. The two libraries take turns seed by seed, after a short run of each that pays for the imports.
Neither evaluates while it is timed.
"""

import argparse
import tempfile
import time
from functools import partial
from itertools import product
from math import inf
from statistics import fmean, median

import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import sparring
from sparring.learn.config import read_recipe

GOAL, WINDOW = 475, 20  # the mean return of the latest training episodes
PPO_RECIPES = ("cartpole-ppo", "cartpole-ppo-fast")
PPO_STEPS, PPO_BATCH, SAC_BATCH = 99_840, 256, 50


class Reached(Exception):
    pass


class Watch:
    """Gets the episodes that end in each batch. Our log has only their mean, so both sides are judged by that."""

    def __init__(self):
        self.returns, self.steps = [], 0

    def __call__(self, count, mean):
        self.returns += [mean] * count
        self.steps += PPO_BATCH
        if len(self.returns) >= WINDOW and fmean(self.returns[-WINDOW:]) >= GOAL:
            raise Reached


class Watching(BaseCallback):
    def __init__(self, watch):
        super().__init__()
        self._watch, self._ended = watch, []

    def _on_step(self):
        self._ended += [info["episode"]["r"] for info in self.locals["infos"] if "episode" in info]
        return True

    def _on_rollout_end(self):
        ended, self._ended = self._ended, []
        self._watch(len(ended), fmean(ended or [0]))


def our_ppo(recipe, seed, steps, watch):
    def progress(row, updates):
        if row["update"]:
            watch(row["ended_episodes"], row.get("return/player_0", 0))

    with tempfile.TemporaryDirectory() as out:
        settings = {"updates": steps // PPO_BATCH, "evaluate.every": 0}
        settings |= {"learner.learning_rate.fraction": 1, "learner.clip.fraction": 1}  # down to 0, as theirs
        sparring.train(recipe, out=out, seed=seed, settings=settings, progress=progress)


def their_ppo(recipe, seed, steps, watch):
    ours = read_recipe(recipe)
    learner = ours["learner"]
    PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", ours["episodes"], seed),
        policy_kwargs={"net_arch": ours["policy"].get("hidden", [64, 64])},
        n_steps=ours["segment"],
        batch_size=learner["batch_size"],
        n_epochs=learner["epochs"],
        gamma=learner["gamma"],
        gae_lambda=learner["lam"],
        learning_rate=lambda left: learner["learning_rate"]["start"] * left,
        clip_range=lambda left: learner["clip"]["start"] * left,
        seed=seed,
        device="cpu",
    ).learn(steps, Watching(watch))


def time_to_goal(train, seed, steps):
    """Seconds and steps. Both are infinite if the goal is not reached."""
    watch, start = Watch(), time.perf_counter()
    try:
        train(seed, steps, watch)
    except Reached:
        return time.perf_counter() - start, watch.steps
    return inf, inf


def our_sac(seed, steps, episodes):
    with tempfile.TemporaryDirectory() as out:
        start, settings = time.perf_counter(), {"updates": steps // SAC_BATCH, "evaluate.every": 0}
        sparring.train("pendulum-sac", out=out, seed=seed, settings=settings)
        seconds = time.perf_counter() - start
        played = sparring.play("gym:Pendulum-v1", f"{out}(temperature=0)", episodes=episodes)
    return seconds, played.returns["player_0"]


def their_sac(seed, steps, episodes):
    start, settings = time.perf_counter(), {"learning_rate": 1e-3, "train_freq": SAC_BATCH, "gradient_steps": SAC_BATCH}
    model = SAC("MlpPolicy", "Pendulum-v1", seed=seed, device="cpu", learning_starts=99, **settings).learn(steps)
    return time.perf_counter() - start, evaluate_policy(model, make_vec_env("Pendulum-v1", seed=seed), episodes)[0]


def compare_ppo(seeds, steps):
    libraries = {"Sparring": our_ppo, "Stable-Baselines3": their_ppo}
    sides = {(recipe, name): partial(train, recipe) for recipe in PPO_RECIPES for name, train in libraries.items()}
    for train in sides.values():
        time_to_goal(train, 0, PPO_BATCH)
    runs = [[time_to_goal(train, seed, steps) for train in sides.values()] for seed in seeds]
    print(f"| settings | library | seconds to {GOAL}, by seed | median | median steps | µs a step |\n{'|---' * 6}|")
    medians = {}
    for (recipe, name), own in zip(sides, zip(*runs, strict=True), strict=True):
        seconds, taken = zip(*own, strict=True)
        medians[recipe, name] = median(seconds)
        cost = median([1e6 * x / count for x, count in own if count < inf] or [inf])
        each = ", ".join(f"{x:.1f}" for x in seconds)
        print(f"| `{recipe}` | {name} | {each} | {median(seconds):.2f} | {median(taken):,.0f} | {cost:.0f} |")
    for ours, theirs in product(PPO_RECIPES, repeat=2):
        ratio = medians[theirs, "Stable-Baselines3"] / medians[ours, "Sparring"]
        print(f"\nOurs with {ours}, against theirs with {theirs}: {ratio:.2f} times as soon", flush=True)


def compare_sac(seeds, steps, episodes):
    sides = {"Sparring": our_sac, "Stable-Baselines3": their_sac}
    for train in sides.values():
        train(0, 2 * SAC_BATCH, 1)
    runs = [[train(seed, steps, episodes) for train in sides.values()] for seed in seeds]
    print(f"| SAC, {steps:,} steps | ms per step | return of the mean move, by seed |\n|---|---|---|")
    medians = []
    for name, own in zip(sides, zip(*runs, strict=True), strict=True):
        seconds, returns = zip(*own, strict=True)
        medians.append(median(seconds))
        print(f"| {name} | {1000 * medians[-1] / steps:.1f} | {', '.join(f'{x:.0f}' for x in returns)} |")
    print(f"\n{medians[1] / medians[0]:.2f} times as fast")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["ppo", "sac"])
    parser.add_argument("--ppo-seeds", type=int, nargs="+", default=range(10))
    parser.add_argument("--sac-seeds", type=int, nargs="+", default=range(3))
    parser.add_argument("--small", action="store_true", help="only show that it runs")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if "ppo" in arguments.parts:
        compare_ppo(*(([0], PPO_BATCH) if arguments.small else (arguments.ppo_seeds, PPO_STEPS)))
    if "sac" in arguments.parts:
        compare_sac(*(([0], 2 * SAC_BATCH, 1) if arguments.small else (arguments.sac_seeds, 6000, 100)))
