"""Does self-play on some games carry over to others? `generalist-lm` with MARS's estimator, and with GRPO's.

    python benchmarks/generalist.py [--seed 0] [--updates 60] [--episodes 96] [--games 100] [--keep FOLDER] [--small]

The pokers are judged exactly, the board games against `random` in both seats, and Hanabi with the model in both.
Uniform play has a row too, as a model that only became less certain would move towards it.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from workloads import MODEL

import sparring
from sparring.games import load_game
from sparring.stats import student

SMALL = {"updates": 1, "episodes": 24, "policy.layers": 1}


def exploitability(game, policy, _):
    return f"{sparring.exploit(game, policy).exploitability:.3f}"


def against_random(game, policy, games):
    seatings = [(policy, "random"), ("random", policy)]
    returns = [returns_of(game, policies, games // 2, seat) for seat, policies in enumerate(seatings)]
    return str(student(np.concatenate(returns).tolist()))


def together(game, policy, games):
    return str(student(returns_of(game, [policy], games, 0).tolist()))


def returns_of(game, policies, games, seat):
    results = sparring.play(game, *policies, episodes=games).results
    return results["return"][results["agent"] == load_game(game).agents[seat]]


JUDGES = {
    "kuhn": exploitability,
    "tic-tac-toe": against_random,
    "mini-hanabi": together,
    "leduc": exploitability,
    "connect-four": against_random,
    "simple-hanabi": together,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=60)
    parser.add_argument("--episodes", type=int, default=96, help="in an update")
    parser.add_argument("--games", type=int, default=100, help="played for each sampled figure")
    parser.add_argument("--keep", type=Path, help="a folder for the runs, which go on from there")
    parser.add_argument("--small", action="store_true", help="only to see that it runs")
    options = parser.parse_args()
    settings = {"policy.model": MODEL, "updates": options.updates, "episodes": options.episodes, "group_size": 8}
    settings |= {"evaluate.every": 0} | (SMALL if options.small else {})

    def report(name, policy):
        figures = [judge(game, policy, options.games) for game, judge in JUDGES.items()]
        print("| " + " | ".join([name, *figures]) + " |", flush=True)

    print("| policy | " + " | ".join(JUDGES) + " |\n" + "|---" * (len(JUDGES) + 1) + "|")
    report("uniform play", "random")
    with tempfile.TemporaryDirectory() as folder:
        for estimator in ("mars", "grpo"):
            out = (options.keep or Path(folder)) / estimator
            own = settings | {"learner.estimator": estimator}
            if out.exists():
                sparring.train(resume=out)
            else:
                sparring.train("generalist-lm", out=out, seed=options.seed, settings=own)
            report(f"`{estimator}`", str(out))
    report("the model at the start", f"hf:{MODEL}")


if __name__ == "__main__":
    main()
