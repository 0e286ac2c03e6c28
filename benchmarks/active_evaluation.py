"""How fast each algorithm of active evaluation finds the true ranking (arXiv:2601.07651).

    python benchmarks/active_evaluation.py [WORLD...] [--seeds 100] [--rounds 2000] [--plot curves.svg]

A world is mallows:PHI, plackett-luce, or a CSV file with agent, task, score and spread. The algorithms are the
product's own schedules and rating methods. They are asked for a ranking after each batch, and the mean error over all
rounds is the area under that curve.
"""

import argparse
from contextlib import suppress
from pathlib import Path

import numpy as np
from simulated_arena import AGENTS, World, mallows, plackett_luce, top_k_error, trial

from sparring import SparringError
from sparring.core import registry
from sparring.core.seeding import derive
from sparring.rate.data import Evidence, TaskScores
from sparring.stats import Figure

OURS, PEER, TOP = "active (ours)", "batch Elo", 3


def refit(spec):
    method = registry.build("rating", spec)
    return lambda: lambda rounds: method(rounds.evidence).values


def averaging():
    def means(rounds):
        agents, size = rounds.agents.ravel(), len(rounds.evidence.names)
        return np.bincount(agents, rounds.scores.ravel(), size) / np.maximum(np.bincount(agents, minlength=size), 1)

    return means


def batch_sco():
    """Warm-started, with one step on all matches for each round."""
    method, ratings, done = registry.build("rating", "soft-condorcet(learning_rate=1)"), None, 0

    def step(rounds):
        nonlocal ratings, done
        start = np.full(len(rounds.evidence.names), 500.0) if ratings is None else ratings
        ratings, done = method.descend(rounds.evidence, start, len(rounds.tasks) - done), len(rounds.tasks)
        return ratings

    return step


def nash_on_tasks():
    """An agent that has not met a task yet gets the mean of all scores there."""
    method = registry.build("rating", "nash-averaging-tasks")

    def ratings(rounds):
        names, (tasks, task) = rounds.evidence.names, np.unique(rounds.tasks, return_inverse=True)
        seen = TaskScores.averaged(rounds.agents.ravel(), task.repeat(2), rounds.scores.ravel())
        table = np.tile(np.bincount(seen.task, seen.score) / np.bincount(seen.task), (len(names), 1))
        table[seen.agent, seen.task] = seen.score
        scored = TaskScores(*np.indices(table.shape).reshape(2, -1), table.ravel())
        with suppress(SparringError):
            return method(Evidence(kind="scores", names=names, tasks=[*map(str, tasks)], scored=scored)).values
        return np.zeros(len(names))

    return ratings


# For each schedule, the algorithms that rank from its rounds.
ALGORITHMS = {
    f"active(top={TOP})": {OURS: refit("bradley-terry")},
    "uniform": {
        "batch SCO": batch_sco,
        "online SCO": refit("soft-condorcet(online=true, learning_rate=0.1)"),
        PEER: refit("elo-batch"),
        "online Elo": refit("elo-online"),
        "Copeland": refit("copeland"),
        "ranked pairs": refit("ranked-pairs"),
        "maximal lottery": refit("maximal-lottery"),
        "Nash averaging": nash_on_tasks,
        "uniform averaging": averaging,
    },
    "ucb": {"UCB": averaging},
}


def world_of(name, draw):
    kind, _, phi = name.partition(":")
    if kind == "mallows":
        return World.of_rankings(mallows(float(phi), draw), draw)
    return World.of_rankings(plackett_luce(-np.sort(-draw.uniform(0, 10, AGENTS)), draw), draw)


def curves(name, options):
    """For each algorithm, the rounds at which it was asked, and its errors [seeds, those rounds, top 3 and all]."""
    fixed, found = World.of_table(Path(name)) if name.endswith(".csv") else None, {}
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        draw = np.random.default_rng(derive(seed, "world"))
        world, stops = (fixed or world_of(name, draw)).shuffled(draw), {1, 4, options.rounds // 3, options.rounds}
        for spec, makers in ALGORITHMS.items():
            rankers = {title: make() for title, make in makers.items() if title in (options.only or makers)}
            played = trial(world, registry.build("schedule", spec), stops, seed, in_turn=OURS in makers)
            for rounds in played if rankers else ():
                for title, ranker in rankers.items():
                    ranking = np.argsort(-ranker(rounds).round(9), kind="stable")
                    errors = [top_k_error(ranking, world.truth, k) for k in (TOP, len(ranking))]
                    found.setdefault(title, {}).setdefault(len(rounds.tasks), []).append(errors)
    return {title: (np.array([*at]), np.array([*at.values()]).swapaxes(0, 1)) for title, at in found.items()}


def report(name, found, options):
    third, last = options.rounds // 3, options.rounds
    print(f"\n{Path(name).name}, {options.seeds} seeds, with 95% intervals\n")
    print(
        f"| algorithm | mean error, top {TOP} | mean error, all | top {TOP} after {third} | after {last} |\n"
        + "|---" * 5
        + "|"
    )
    for title, (at, errors) in found.items():
        means = np.trapezoid(errors, at, axis=1) / (last - 1)
        columns = [means[:, 0], means[:, 1], errors[:, at == third, 0].ravel(), errors[:, -1, 0]]
        print(f"| {title} | " + " | ".join(str(Figure.of(column)) for column in columns) + " |")
    if {OURS, PEER} <= found.keys():
        (at, ours), target = found[OURS], found[PEER][1][:, -1, 0].mean()
        above = np.flatnonzero(ours[:, :, 0].mean(0) > target + 1e-12)
        reached = (
            "never"
            if len(above) and above[-1] + 1 == len(at)
            else f"from round {at[above[-1] + 1 if len(above) else 0]} on"
        )
        print(f"\nOurs is at or below {PEER}'s last error {reached}.", flush=True)


def plot(worlds, path):
    import matplotlib.figure

    figure = matplotlib.figure.Figure((3.6 * len(worlds) + 1.5, 3.4), layout="constrained")
    for axes, (name, found) in zip(figure.subplots(1, len(worlds), squeeze=False)[0], worlds.items(), strict=True):
        for title in [x for x in (OURS, PEER, "batch SCO", "online Elo", "uniform averaging") if x in found]:
            at, errors = found[title]
            points = [Figure.of(column) for column in errors[:, :, 0].T]
            axes.plot(at, [point.mean for point in points], label=title)
            axes.fill_between(at, [max(x.low, 0) for x in points], [x.high for x in points], alpha=0.15, linewidth=0)
        axes.set(title=Path(name).name, xscale="log", xlabel="rounds", xlim=(16, None), ylim=(0, 0.45))
    figure.axes[0].set_ylabel(f"top-{TOP} error")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("worlds", nargs="*", default=["mallows:0.3", "mallows:0.6", "plackett-luce"])
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=2000)
    parser.add_argument("--only", action="append", help="an algorithm; may be repeated")
    parser.add_argument("--plot", type=Path, help="draw the curves in this file")
    options, worlds = parser.parse_args(), {}
    for name in options.worlds:
        worlds[name] = curves(name, options)
        report(name, worlds[name], options)
    if options.plot:
        plot(worlds, options.plot)


if __name__ == "__main__":
    main()
