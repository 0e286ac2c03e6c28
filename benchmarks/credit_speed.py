"""Time estimators on large tables, beside sorting the same rows and beside a plain loop.

    python benchmarks/credit_speed.py [ROWS...]

A timing starts from an Arrow table, so it includes checking the table. Each is the best of a few.
"""

import sys
import time
import tracemalloc
from collections import defaultdict

import numpy as np
import pyarrow as pa

from sparring import Steps
from sparring.core import registry

METHODS = ("grpo", "mars", "gae", "gigpo")


def make_table(rows, shuffled=True):
    """Two agents, episodes of 1 to 19 turns in groups of 8, and 50 observations."""
    draw = np.random.default_rng(0)
    lengths = draw.integers(1, 20, rows // 5)
    episode = np.repeat(np.arange(len(lengths)), lengths)[:rows]
    turn = np.arange(rows) - (np.cumsum(lengths) - lengths)[episode]
    columns = {
        "group": episode // 8,
        "episode": episode,
        "turn": turn,
        "agent": pa.array(["player_0", "player_1"]).take(turn % 2),
        "observation": pa.array([f"You are in room {room}." for room in range(50)]).take(draw.integers(0, 50, rows)),
        "reward": draw.random(rows),
        "value": draw.random(rows),
    }
    return pa.table(columns).take(draw.permutation(rows) if shuffled else np.arange(rows))


def plain_grpo(table):
    keys = list(zip(*(table[name].to_pylist() for name in ("group", "agent", "episode")), strict=True))
    groups = defaultdict(lambda: defaultdict(float))
    for (group, agent, episode), reward in zip(keys, table["reward"].to_pylist(), strict=True):
        groups[group, agent][episode] += reward
    scores = {}
    for (group, agent), returns in groups.items():
        mean = sum(returns.values()) / len(returns)
        spread = (sum((x - mean) ** 2 for x in returns.values()) / max(len(returns) - 1, 1)) ** 0.5
        scores |= {(group, agent, episode): (x - mean) / (spread + 1e-6) for episode, x in returns.items()}
    return [scores[key] for key in keys]


def seconds(function, *arguments):
    timings = []
    while len(timings) < 7 and (len(timings) < 2 or sum(timings) < 2):
        start = time.perf_counter()
        function(*arguments)
        timings.append(time.perf_counter() - start)
    return min(timings)


def peak_bytes(function, *arguments):
    """NumPy's peak and Arrow's, added up."""
    usual = pa.default_memory_pool()
    pa.set_memory_pool(pool := pa.proxy_memory_pool(usual))
    tracemalloc.start()
    function(*arguments)
    peak = tracemalloc.get_traced_memory()[1] + pool.max_memory()
    tracemalloc.stop()
    pa.set_memory_pool(usual)
    return peak


def estimate(name, table):
    return registry.build("estimator", name)(Steps(table))["advantage"]


def main(sizes):
    print("| rows | method | seconds | ns per row | times the sort | bytes per row |\n" + "|---" * 6 + "|")
    middle = min(max(sizes), 1_000_000)
    for rows, shuffled in [*((rows, True) for rows in sizes), (middle, False)]:
        table = make_table(rows, shuffled)
        sort = seconds(np.lexsort, (table["turn"].to_numpy(), table["episode"].to_numpy()))
        print(
            f"| {rows:,}, {'shuffled' if shuffled else 'in order'} | sort | {sort:.3f} | {sort / rows * 1e9:.0f} | | |"
        )
        for name in METHODS:
            taken, peak = seconds(estimate, name, table), peak_bytes(estimate, name, table)
            print(f"| | `{name}` | {taken:.3f} | {taken / rows * 1e9:.0f} | {taken / sort:.1f} | {peak / rows:.0f} |")
    for shuffled in (True, False):
        table = make_table(middle, shuffled)
        assert np.allclose(plain_grpo(table), estimate("grpo", table))
        ratio = seconds(plain_grpo, table) / seconds(estimate, "grpo", table)
        print(
            f"{middle:,} rows, {'shuffled' if shuffled else 'in order'}: grpo is {ratio:.0f}x as fast as a plain loop."
        )


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or [100_000, 1_000_000, 10_000_000])
