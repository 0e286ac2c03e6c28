"""Time a CPU-bound arena in one process, and on Ray workers.

    python benchmarks/workers.py [--workers 2] [--budget 288] [--iterations 200]

Three tree searches of different sizes play Connect Four. Both times are of the whole call to `arena`, so the second
includes importing, starting and stopping Ray. The machine should be idle, with a core for each worker.
It takes several minutes: in a much shorter arena, the seconds that Ray takes to start would decide the ratio.
"""

import argparse
import time

import sparring


def timed(policies, budget, workers):
    """The seconds in all, and the results."""
    start = time.perf_counter()
    results = sparring.arena("connect-four", *policies, budget=budget, workers=workers).results
    return time.perf_counter() - start, results.rows()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--budget", type=int, default=288, help="games")
    parser.add_argument("--iterations", type=int, default=200, help="of the middle search")
    options = parser.parse_args()
    policies = [f"mcts:{int(options.iterations * size)}" for size in (0.5, 1, 1.5)]
    timed(["mcts:2", "random"], 2, 0)  # imports
    (alone, expected), (spread, rows) = (timed(policies, options.budget, count) for count in (0, options.workers))
    assert rows == expected
    print(f"one process: {alone:.1f} s")
    print(f"{options.workers} workers: {spread:.1f} s for the same {options.budget} games")
    print(f"{alone / spread:.2f} times as fast")


if __name__ == "__main__":
    main()
