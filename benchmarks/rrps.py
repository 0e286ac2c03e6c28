"""The figures of docs/results/social.md.

    python benchmarks/rrps.py bots TABLE.csv    every bot against every bot, beside the published table
    python benchmarks/rrps.py score POLICY...   each against all bots, and against the two splits apart

TABLE.csv has the mean return of each row's bot against each column's, with the names in its first row and column.
"""

import argparse
import csv
import random
import time
from pathlib import Path

import numpy as np
from scipy.stats import kendalltau

import sparring
from sparring.arena.populations import Cells
from sparring.arena.rrps import duel
from sparring.play.config import EpisodeSpec, RolloutConfig


def published(path):
    """The paper's return and aggregate for each bot."""
    _, *rows = csv.reader(path.read_text().splitlines())
    returns = {name: np.array(cells, float) for name, *cells in rows}
    return {name: (row.mean(), row.mean() + row.min()) for name, row in returns.items()}


def changed_by_order(game, standings):
    """How many episodes end otherwise when all are played again, shuffled and in other batches."""
    seats, specs, before = {name: (name, sparring.load_policy(f"bot:{name}", game)) for name in game.bots}, [], []
    for name, standing in standings.items():
        for row in standing.results.split("policy")[standing.policy].rows():
            table = dict.fromkeys(game.agents, seats[row["bot"]]) | {row["agent"]: seats[name]}
            specs.append(EpisodeSpec(game, table, len(specs), row["episode"], row["seed"]))
            before.append((row["agent"], row["return"]))
    random.Random(0).shuffle(specs)
    again = {(row["group"], row["agent"]): row["return"] for row in duel(specs, RolloutConfig(at_once=5)).rows()}
    return sum(again[group, agent] != total for group, (agent, total) in enumerate(before)), len(specs)


def bots(game, options):
    paper, start = published(options.table), time.process_time()
    ours = {
        name: sparring.population(game, f"bot:{name}", episodes=options.episodes, seed=options.seed) for name in paper
    }
    print(f"{time.process_time() - start:.0f} CPU-seconds")
    print("| bot | return | published | aggregate | naive | published |")
    naive = {name: found.mean_return.mean - found.naive_exploitability for name, found in ours.items()}
    for name in sorted(paper, key=lambda name: -paper[name][1]):
        figures = ours[name].mean_return.mean, paper[name][0], ours[name].aggregate.mean, naive[name], paper[name][1]
        print(f"| {name} |", *(f"{x:.1f} |" for x in figures))
    gaps = [abs(ours[name].mean_return.mean - paper[name][0]) for name in paper]
    print(f"Returns differ by {np.mean(gaps):.1f} on average, and at most by {max(gaps):.1f}")
    for kind, scores in {"aggregate": [x.aggregate.mean for x in ours.values()], "naive": [*naive.values()]}.items():
        tau = kendalltau(scores, [aggregate for _, aggregate in paper.values()]).statistic
        print(f"Kendall tau, {kind}: {tau:.3f}", flush=True)
    print("In another order, {} of {} episodes changed".format(*changed_by_order(game, ours)))


def score(game, options):
    print("| policy | bots | return | exploitability | naive | aggregate |")
    for policy in options.policies:
        start = time.process_time()
        found = sparring.population(game, policy, episodes=options.episodes, seed=options.seed)
        own = found.results.split("policy")[found.policy].sound().split("bot")
        for split, names in {"all": [*game.bots], **game.bot_splits}.items():
            cells = Cells({bot: [*zip(own[bot]["agent"], own[bot]["return"], strict=True)] for bot in names})
            naive = -min(found.against[bot].mean for bot in names)
            figures = cells.mean(), cells.exploitability(), f"{naive:.1f}", cells.aggregate()
            print(f"| {policy} | {split} |", *(f"{x} |" for x in figures))
        print(", ".join(f"{bot} {figure.mean:.0f}" for bot, figure in found.against.items()))
        print(f"{time.process_time() - start:.0f} CPU-seconds", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    table, policies = commands.add_parser("bots"), commands.add_parser("score")
    table.add_argument("table", type=Path)
    policies.add_argument("policies", nargs="+")
    for command, work, episodes in (table, bots, 10), (policies, score, 100):
        command.set_defaults(work=work)
        command.add_argument("--episodes", type=int, default=episodes)
        command.add_argument("--rounds", type=int, default=1000)
        command.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    options.work(sparring.load_game(f"rrps(rounds={options.rounds})"), options)


if __name__ == "__main__":
    main()
