"""What the policies that search earn and spend, and how near the particle filter comes to its target.

    python benchmarks/search.py [maze] [kuhn] [target] [--seed N] [--small]

The base is `random`, and so is the opponent. The maze's value is learnt by the recipe `maze-mc-value`.
"""

import argparse
import tempfile
import time
from collections import Counter
from itertools import product
from math import exp

import numpy as np

import sparring
from sparring import Outcome, View
from sparring.games.classic.solo import AGENT, SoloState


class Word:
    """Spell a word of two letters. Each beginning pays something."""

    agents = (AGENT,)

    def __init__(self):
        self.pay = {"a": 0, "b": 0.5, "aa": 0, "ab": 1, "ba": -1, "bb": 1.5}

    def start(self, seed):
        return SoloState(self, "", seed)

    def view(self, word):
        return View(observation=word, actions=["a", "b"])

    def outcomes(self, word, letter):
        return [(1, word + letter, Outcome(rewards={AGENT: self.pay[word + letter]}, terminated=bool(word)))]


class Values:
    def __init__(self, **table):
        self.table = table

    def scores(self, ballots):
        return [[0] * len(ballot.candidates) for ballot in ballots]

    def values(self, requests):
        return [self.table[request.view.observation] for request in requests]


def compare(game, policies, episodes, seed, run=None):
    print(f"\n| {game} | return | calls | scorer calls | CPU s |\n" + "|---" * 5 + "|")
    agent, *others = sparring.load_game(game).agents
    for name in ["random", *policies]:
        spec, start = name.replace("(", "(base=random, ").replace("RUN", repr(run)), time.process_time()
        steps = sparring.play(game, spec, *["random" for _ in others], episodes=episodes, seed=seed).steps
        rows = [row for row in steps.rows() if row["agent"] == agent]
        returns = np.bincount([row["episode"] for row in rows], [row["reward"] for row in rows])
        calls = sum(row.get("calls", 1) for row in rows) / episodes
        scored = sum(row.get("scorer_calls", 0) for row in rows) / episodes
        earned = f"{returns.mean():.2f} ± {returns.std(ddof=1) / episodes**0.5:.2f}"
        print(f"| `{name}` | {earned} | {calls:.0f} | {scored:.0f} | {time.process_time() - start:.0f} |", flush=True)


def maze(seed, small):
    policies = ["particles(n=5)", "particles(n=15)", "particles(n=5, scorer=RUN)", "particles(n=15, scorer=RUN)"]
    policies += ["particles(n=5, scorer=RUN, resample_at=[2, 4])", "tree-search(worlds=1, iterations=5, scorer=RUN)"]
    policies += ["tree-search(worlds=1, iterations=5)"]
    settings = {"evaluate.every": 0} | ({"updates": 1, "data.episodes": 4} if small else {})
    with tempfile.TemporaryDirectory() as folder:
        sparring.train("maze-mc-value", out=folder, seed=seed + 1, settings=settings)
        compare("maze", policies, 2 if small else 200, seed, run=folder)


def kuhn(seed, small):
    policies = ["particles(n=8)", "tree-search(worlds=1)", "tree-search(worlds=8)"]
    compare("kuhn", policies, 2 if small else 1000, seed)


def target(seed, small):
    """The total variation from base(word) * exp(return), over the four words."""
    game, episodes, sizes = Word(), 2 if small else 1000, (1, 4, 32)
    mass = {x + y: exp(game.pay[x] + game.pay[x + y]) for x, y in product("ab", "ab")}
    print("\n| values | " + " | ".join(f"n = {n}" for n in sizes) + " |\n" + "|---" * 4 + "|")
    for name, values in {"exact": Values(a=0.62, b=0.89), "misleading": Values(a=2, b=0)}.items():
        distances = []
        for n in sizes:
            policy = {"kind": "particles", "base": "random", "scorer": values, "n": n}
            policy |= {"kl_coef": 1, "resample_at": [1], "final": "weight"}
            letters = sparring.play(game, policy, episodes=episodes, seed=seed).steps["action"]
            drawn = Counter(map("".join, letters.reshape(-1, 2)))
            distances.append(sum(abs(drawn[x] / episodes - mass[x] / sum(mass.values())) for x in mass) / 2)
        print(f"| {name} | " + " | ".join(f"{x:.3f}" for x in distances) + " |", flush=True)


def main():
    parts = {part.__name__: part for part in (maze, kuhn, target)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--small", action="store_true", help="only see that it runs")
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options.seed, options.small)


if __name__ == "__main__":
    main()
