"""How often the 95% intervals of bradley-terry hold the true rating.

    python benchmarks/rating_coverage.py [--trials 1000]

Each trial draws new strengths with a std of 120 Elo points. Where tasks suit some agents, the truth is the rating that
endless tasks would give. The standard errors come from the spread between trials.
"""

import argparse
from itertools import islice

import numpy as np
from scipy.special import expit

from sparring.arena.schedulers import Tally, batch_size
from sparring.core import registry
from sparring.rate.data import Evidence, Matches
from sparring.rate.methods.base import ELO, MIDDLE
from sparring.rate.methods.bradley_terry import BradleyTerry, strengths

NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(41)


def pairs(draw, agents, count):
    a = draw.integers(agents, size=count)
    return a, (a + draw.integers(1, agents, size=count)) % agents


def rated_as(chance):
    """The strengths that endless games between all pairs would give."""
    return strengths(chance * (1 - np.eye(len(chance))))


def blurred(theta, std):
    return rated_as(expit((theta[:, None] - theta)[..., None] + std * NODES) @ WEIGHTS / WEIGHTS.sum())


def independent(draw, theta, count, draws=0.0):
    a, b = pairs(draw, len(theta), count)
    score = np.where(draw.random(count) < draws, 0.5, draw.random(count) < expit(theta[a] - theta[b]))
    truth = rated_as(draws / 2 + (1 - draws) * expit(theta[:, None] - theta))
    return Matches(len(theta), a, b, score, np.ones(count)), truth


def on_tasks(draw, theta, tasks, each):
    """Each task moves each agent's strength by a normal with a std of 0.7."""
    task, (a, b) = np.repeat(np.arange(tasks), each), pairs(draw, len(theta), tasks * each)
    local = theta + draw.normal(0, 0.7, (tasks, len(theta)))
    score = draw.random(len(a)) < expit(local[task, a] - local[task, b])
    return Matches(len(theta), a, b, score * 1.0, np.ones(len(a)), task), blurred(theta, 0.7 * 2**0.5)


def swapped(draw, theta, seeds):
    """Each seed favours the first seat by a normal with a std of 2, and is played from both."""
    (a, b), luck = pairs(draw, len(theta), seeds), np.tile(draw.normal(0, 2, seeds), 2)
    a, b = np.r_[a, b], np.r_[b, a]
    score = draw.random(2 * seeds) < expit(theta[a] - theta[b] + luck)
    return Matches(len(theta), a, b, score * 1.0, np.ones(2 * seeds), np.tile(np.arange(seeds), 2)), blurred(theta, 2)


def uneven_seats(draw, theta, count):
    """The agent with the lower number sits first in four games of five."""
    pair, usual = np.sort(pairs(draw, len(theta), count), axis=0), draw.random(count) < 0.8
    a, b = np.where(usual, pair, pair[::-1])
    score = draw.random(count) < expit(theta[a] - theta[b] + 100 / ELO)
    return Matches(len(theta), a, b, score * 1.0, np.ones(count)), theta - theta.mean()


def scheduled(draw, theta, count, schedule="active"):
    chooser, names, sides, score = registry.build("schedule", schedule), [*map(str, range(len(theta)))], [], []
    matches, evidence, met = None, None, np.zeros((len(theta),) * 2, np.int64)
    while len(sides) < count and not (evidence and chooser.settled(evidence)):
        chosen = chooser(Tally.of(evidence, names, met), int(draw.integers(2**31)))
        for a, b in islice(chosen, min(batch_size(len(sides)), count - len(sides))):
            met[a, b] = met[b, a] = met[a, b] + 1
            sides.append((a, b))
            score.append(draw.random() < expit(theta[a] - theta[b]))
        matches = Matches(len(theta), *np.array(sides).T, np.array(score, float), np.ones(len(sides)))
        evidence = Evidence(kind="matches", names=names, played=matches)
    return matches, theta - theta.mean()


CASES = {
    "8 agents, 80 games": (8, independent, 80),
    "8 agents, 2,000 games": (8, independent, 2000),
    "50 agents, 1,000 games": (50, independent, 1000),
    "8 agents, 400 games, 40% of them draws": (8, independent, 400, 0.4),
    "8 agents, 400 games in uneven seats, the first worth 100 points": (8, uneven_seats, 400),
    "8 agents, 200 seeds played from both seats": (8, swapped, 200),
    "8 agents, 10 tasks of 200 games": (8, on_tasks, 10, 200),
    "8 agents, 50 tasks of 40 games": (8, on_tasks, 50, 40),
    "8 agents, 100 games chosen by `active`": (8, scheduled, 100),
    "8 agents, 500 games chosen by `active`": (8, scheduled, 500),
    "8 agents, 2,000 games chosen by `active`": (8, scheduled, 2000),
}


def rated(matches, **settings):
    names = [*map(str, range(matches.agents))]
    return BradleyTerry(**settings)(Evidence(kind="matches", names=names, played=matches, seated=True))


def covered(matches, truth, **settings):
    found = rated(matches, **settings)
    return np.mean(
        np.abs(found.values - MIDDLE - ELO * truth) <= found.uncertainty().half_widths(np.arange(len(truth)))
    )


def shown(shares):
    return f"{np.mean(shares):.1%} ± {np.std(shares) / len(shares) ** 0.5:.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    draw = np.random.default_rng(options.seed)
    print("| data | coverage | if clusters are ignored | the best agent is first |\n|---|---|---|---|")
    for title, (agents, make, *sizes) in CASES.items():
        trials = [make(draw, draw.normal(0, 120 / ELO, agents), *sizes) for _ in range(options.trials)]
        naive = "" if trials[0][0].cluster is None else shown([covered(*x, cluster=False) for x in trials])
        best = shown([rated(matches).values.argmax() == truth.argmax() for matches, truth in trials])
        print(f"| {title} | {shown([covered(*x) for x in trials])} | {naive} | {best} |", flush=True)
    stops = []
    for _ in range(max(options.trials // 4, 1)):
        matches, truth = scheduled(draw, draw.normal(0, 120 / ELO, 8), 5000, "active(top=1, stop=0.95)")
        if len(matches.a) < 5000:
            stops.append((len(matches.a), rated(matches).values.argmax() != truth.argmax()))
    games, wrong = np.array(stops or [(0, 0)]).T
    print(
        f"\nactive(top=1, stop=0.95) stopped within 5,000 games in {len(stops)} of {max(options.trials // 4, 1)} "
        f"trials, after a median of {np.median(games):.0f}, and named the wrong agent in {wrong.sum()}."
    )


if __name__ == "__main__":
    main()
