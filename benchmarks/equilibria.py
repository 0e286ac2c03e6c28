"""Self-play in games that can be solved: how fast hands are played, and how near an equilibrium each recipe gets.

    python benchmarks/equilibria.py speed
    python benchmarks/equilibria.py curves leduc-table mccfr:leduc_poker --seeds 0 1 2 --plot curves.png

`speed` trains `leduc-table` on the graph and with the runner, in turns. `curves` trains recipes, and runs OpenSpiel's
outcome-sampling MCCFR (in C++) on the game after `mccfr:`, for as long as the recipe before it took. Seconds
there are CPU seconds, so set OMP_NUM_THREADS=1. MCCFR's leave out its evaluations, while a recipe's include them.
"""

import argparse
import tempfile
import time
from statistics import median
from typing import NamedTuple

import pyspiel

import sparring
from sparring.learn.config import configure, read_recipe

METRICS = {"exploitability": "last", "average_exploitability": "average"}


class Point(NamedTuple):
    hands: int
    seconds: float
    exploitability: float


def hands_per_second(graph, updates, settings):
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        settings = settings | {"graph": graph, "exploration": 0, "updates": updates}
        sparring.train("leduc-table", out=folder, settings=settings, progress=lambda row, _: rows.append(row))
    return updates * episodes_of("leduc-table", settings) / sum(row["seconds"] for row in rows[1:])


def speed(options, settings):
    """Neither side explores, which the runner cannot. The graph gets more updates, so that both take about as long."""
    sides = {"graph": (True, 20 * options.updates), "runner": (False, options.updates)}
    rates = {name: [] for name in sides}
    for _ in range(options.repeats):
        for name, (graph, updates) in sides.items():
            rates[name].append(hands_per_second(graph, updates, settings))
    print("| source | hands a second | range |\n|---|---|---|")
    for name, own in rates.items():
        print(f"| {name} | {median(own):,.0f} | {min(own):,.0f} to {max(own):,.0f} |")
    print(f"\nThe graph is {median(rates['graph']) / median(rates['runner']):.0f} times as fast.")


def episodes_of(recipe, settings):
    config = configure(read_recipe(recipe), settings, recipe)
    return 0 if config.exact_gradient else config.episodes


def train(recipe, seed, settings):
    lines, start, episodes = {}, time.process_time(), episodes_of(recipe, settings)

    def note(row, _):
        for metric in METRICS.keys() & row.keys():
            point = Point(row["update"] * episodes, time.process_time() - start, row[metric])
            lines.setdefault(METRICS[metric], []).append(point)

    with tempfile.TemporaryDirectory() as folder:
        sparring.train(recipe, seed=seed, out=folder, settings=settings, progress=note)
    return lines


def mccfr(name, seed, seconds):
    game = pyspiel.load_game(name)
    solver, points, iterations, spent = pyspiel.OutcomeSamplingMCCFRSolver(game, seed=seed), [], 0, 0.0
    while spent < seconds:
        more, start = max(1000, min(iterations // 2, 500_000)), time.process_time()
        for _ in range(more):
            solver.run_iteration()  # a hand for each player
        iterations, spent = iterations + more, spent + time.process_time() - start
        nash_conv = pyspiel.nash_conv(game, solver.average_policy(), True)
        points.append(Point(iterations * game.num_players(), spent, nash_conv / game.num_players()))
    return {"average": points}


def curves(options, settings):
    print("| method | policy | seed | hands | seconds | exploitability |\n|---|---|---|---|---|---|")
    found, seconds = {}, 60.0
    for seed in options.seeds:
        for method in options.methods:
            game = method.removeprefix("mccfr:")
            lines = train(method, seed, settings) if game == method else mccfr(game, seed, seconds)
            for policy, points in lines.items():
                hands, seconds, last = points[-1]
                print(f"| `{method}` | {policy} | {seed} | {hands:,} | {seconds:.0f} | {last:.4f} |", flush=True)
                found.setdefault(f"{method}, {policy} policy", []).append(points)
    if options.plot:
        plot(found, options.plot)


def plot(found, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, unit in zip(figure.subplots(1, 2, sharey=True), ("hands", "seconds"), strict=True):
        for colour, (label, runs) in enumerate(found.items()):
            for place, points in enumerate(runs):
                shown = [point for point in points if point.hands]
                x, y = [getattr(point, unit) for point in shown], [point.exploitability for point in shown]
                axes.loglog(x, y, color=f"C{colour}", linewidth=1, label=None if place else label)
        axes.set_xlabel(unit.replace("seconds", "CPU seconds"))
        axes.grid(alpha=0.3, which="both")
    figure.axes[0].set_ylabel("exploitability")
    figure.axes[0].legend(fontsize=8)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["speed", "curves"])
    parser.add_argument("methods", nargs="*", help="recipes, and mccfr:GAME with OpenSpiel's name of the game")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--updates", type=int, default=4, help="of the runner, in `speed`")
    parser.add_argument("--plot", help="draw the curves into this file")
    parser.add_argument("--small", action="store_true", help="only see that it runs")
    options = parser.parse_args()
    {"speed": speed, "curves": curves}[options.part](options, {"updates": 2, "episodes": 8} if options.small else {})


if __name__ == "__main__":
    main()
