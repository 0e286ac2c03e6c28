"""Time `sparring.rate` beside evalica's Bradley-Terry, on the same pandas frame.

    python benchmarks/rating_speed.py [--matches 1000000] [--many-agents 5000]

Ours is the whole command: reading the names, the fit, its intervals, and the search for cycles and a seat advantage.
evalica's is the fit alone. It is left out if it is not installed. Each timing is the best of five.
"""

import argparse
import multiprocessing
import time
import timeit
from importlib.util import find_spec

import numpy as np
import pandas as pd
from scipy.special import expit
from workloads import peak_gb

import sparring


def battles(agents, count):
    draw = np.random.default_rng(0)
    strengths, a = draw.normal(0, 1, agents), draw.integers(agents, size=count)
    b, names = (a + draw.integers(1, agents, size=count)) % agents, np.array([f"model-{x}" for x in range(agents)])
    score = np.where(draw.random(count) < 0.1, 0.5, draw.random(count) < expit(strengths[a] - strengths[b]))
    return pd.DataFrame({"a": names[a], "b": names[b], "score": score})


def best(work):
    return min(timeit.repeat(work, number=1, repeat=5))


def with_evalica(frame):
    import evalica

    sides = {1.0: evalica.Winner.X, 0.0: evalica.Winner.Y, 0.5: evalica.Winner.Draw}
    winners = [sides[score] for score in frame["score"]]
    theirs = np.log(evalica.bradley_terry(frame["a"], frame["b"], winners).scores)
    ours = pd.Series(sparring.rate(frame, settings={"l2": 0}).ratings)
    gap = (1000 + (theirs - theirs.mean()) * 400 / np.log(10) - ours).abs().max()
    lists = frame["a"].tolist(), frame["b"].tolist()
    timings = [best(lambda xs=xs: evalica.bradley_terry(*xs, winners)) for xs in [(frame["a"], frame["b"]), lists]]
    return min(timings), gap


def many(agents):
    frame, start = battles(agents, 20 * agents), time.perf_counter()
    rated = sparring.rate(frame)
    intervals = sum(line.low is not None for line in rated.ranking)
    print(
        f"{agents:,} agents, {len(frame):,} matches, {intervals:,} intervals: "
        f"{time.perf_counter() - start:.1f} s, {peak_gb():.2f} GB"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--matches", type=int, default=1_000_000)
    parser.add_argument("--agents", type=int, default=200)
    parser.add_argument("--many-agents", type=int, default=5000)
    options = parser.parse_args()
    alone = multiprocessing.Process(target=many, args=[options.many_agents])  # first, so that its peak is its own
    alone.start()
    alone.join()
    for count in (options.matches // 10, options.matches, options.matches * 4):
        frame = battles(options.agents, count)
        seconds = best(lambda frame=frame: sparring.rate(frame))
        print(f"{count:,} matches among {options.agents} agents: {seconds:.3f} s", end="")
        if find_spec("evalica"):
            theirs, gap = with_evalica(frame)
            print(
                f"; evalica {theirs:.3f} s, {theirs / seconds:.1f} times as long; ratings within {gap:.1g} Elo", end=""
            )
        print(flush=True)


if __name__ == "__main__":
    main()
