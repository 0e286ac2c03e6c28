"""Learn Mini-Gems from demonstrations, and set each method against the exact expert.

    python benchmarks/demonstrations.py [METHOD:EPISODES ...] [--seeds 0 1 2 3 4] [--small]

A figure is the mean over the seeds, each with demonstrations of its own. Return is 0 for uniform play and 1 for the
expert. KL is from the expert, in the states that it visits. Correlation is with the true reward once shaping is taken
out of both: that of log policy, which is the reward that soft Q-values imply, or for MA-AIRL that of g.
The exit status is 1 if a target is missed.
"""

import argparse
import sys
import tempfile
import time
from collections import defaultdict

import numpy as np
import torch
from scipy import linalg, sparse

import sparring
from sparring.learn.build import build_trainer
from sparring.learn.config import configure, read_recipe
from sparring.policies.network.policy import Network
from sparring.runs import Run

GAME, GAMMA = sparring.load_game("mini-gems"), 0.9
MODEL, EXACT_Q, EXPERT = GAME.solution
FEATURES = torch.tensor(GAME.features(MODEL.states)[:, 0], dtype=torch.float32)
CELLS = [
    *(f"{method}:{episodes}" for episodes in (3, 10, 30, 300) for method in ("clone", "mamql")),
    *("counts:10", "tabular-mamql:10", "ma-airl:10", "equilibrium-fit:30"),
]
LONG = "mamql:30"  # goes on to five times as many steps, to show that Q stays bounded


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.values = torch.nn.Parameter(torch.zeros(2 * len(FEATURES), len(GAME.moves)))

    def forward(self, features, seat):
        return self.values.index_select(0, seat.flatten() * len(FEATURES) + states_of(features)).view(
            1, *seat.shape, -1
        )


class Tabular(Network):
    """A table of Q in the place of a network."""

    def build(self, draw):
        return Lookup()


def states_of(features):
    return torch.from_numpy(GAME.restore(np.reshape(np.asarray(features), (-1, 1, FEATURES.shape[1])), None))


METHODS = {
    **{name: (f"mini-gems-{name}", {}) for name in ("clone", "mamql", "ma-airl", "equilibrium-fit")},
    **{name: ("mini-gems-mamql", {"learner.kind": name}) for name in ("mamql-released", "iq-learn")},
    "tabular-mamql": (
        "mini-gems-mamql",
        {"policy.kind": Tabular, "learner.kind": "mamql-released", "learner.learning_rate": 0.03, "learner.l2": 0},
    ),
}


class Correlation:
    """Pearson's, weighted by the expert's visits, of what a least-squares fit by shaping leaves of two rewards."""

    def __init__(self):
        visits, count = MODEL.visits(EXPERT, GAME.ticks), len(MODEL.states)
        cases, self.parts = np.indices(visits.shape).reshape(3, -1), []
        for seat, true in enumerate(MODEL.averaged(MODEL.rewards, EXPERT)):
            rows, chances = cases[seat] * count + cases[2], EXPERT[1 - seat, cases[1 - seat], cases[2]]
            shaping = sparse.csr_array((GAMMA * chances, (rows, MODEL.following.ravel())), (true.size, count))
            shaping = shaping - sparse.vstack([sparse.identity(count)] * len(GAME.moves))
            weights = visits.sum(1 - seat).ravel() / GAME.ticks
            normal = linalg.cho_factor((shaping.T @ sparse.diags(weights) @ shaping).toarray())
            self.parts.append((true.ravel(), weights, shaping, normal))

    def __call__(self, rewards, *, raw=False):
        each = []
        for learnt, (true, weights, shaping, normal) in zip(rewards, self.parts, strict=True):
            pair = np.stack([true, learnt.ravel()], 1)
            left = pair if raw else pair - shaping @ linalg.cho_solve(normal, shaping.T @ (weights[:, None] * pair))
            (first, both), (_, second) = np.cov(left.T, aweights=weights)
            each.append(both / np.sqrt(first * second))
        return np.mean(each)


def measured(q, correlation, reward=None):
    """`q` is [agents, moves, states], as is `reward`."""
    policy, values = MODEL.soft(q)
    judged = GAME.exact_metrics(lambda agent, views: policy[GAME.agents.index(agent)].T)
    reward = q - values[:, None] if reward is None else reward
    return {"return": judged["normalized_return"], "kl": judged["expert_kl"], "correlation": correlation(reward)}


@torch.no_grad()
def outputs(module):
    return np.array([module(FEATURES, torch.full([len(FEATURES)], seat))[0].T.double().numpy() for seat in range(2)])


def counted(steps):
    counts = np.full(EXPERT.shape, 0.1)
    seats, moves = ([*map(names.index, steps[key])] for key, names in (("agent", GAME.agents), ("action", GAME.moves)))
    np.add.at(counts, (seats, moves, states_of(np.stack(steps["features"])).numpy()), 1)
    return np.log(counts)


def learnt(cell, steps, seed, correlation, *, small):
    if (method := cell.partition(":")[0]) == "counts":
        return measured(counted(steps), correlation)
    recipe, settings = METHODS[method]
    updates, figures = 1 if small else read_recipe(recipe)["updates"], {}
    settings = settings | {"data": steps, "seed": seed, "evaluate.every": 0, "checkpoint_every": 1000}
    settings |= {"updates": updates * (5 if cell == LONG else 1)}
    trainer = build_trainer(configure(read_recipe(recipe), settings, recipe))  # as `train` does, but with no report
    learner = trainer.roles.trained[0].learner

    def measure(row, total):
        if row["update"] == updates and method == "equilibrium-fit":
            reward = MODEL.averaged(learner._rewards(learner._weights), EXPERT)
            figures.update(measured(learner._q, correlation, reward))
            figures.update({term: row[f"weight/{term}"] for term in ("own_gem", "purple")})
        elif row["update"] == updates:
            reward = outputs(learner.reward) if hasattr(learner, "reward") else None
            figures.update(
                measured(outputs(trainer.roles.policy.module), correlation, reward if method == "ma-airl" else None)
            )
            figures.update({"reward model": correlation(reward)} if method == "mamql" else {})

    with tempfile.TemporaryDirectory() as folder:
        (run := Run(folder)).write_config({})
        trainer.run(run, measure)
    return figures | ({"max Q at the end": np.abs(outputs(trainer.roles.policy.module)).max()} if cell == LONG else {})


def solver_targets(correlation):
    policy, values = MODEL.soft(EXACT_Q)
    visited = MODEL.visits(policy, 30).sum((0, 1)) / 30
    implied = EXACT_Q - GAMMA * MODEL.averaged(values.take(MODEL.following, 1), policy)
    corner = [[0.2942, 0.1133, 0.0039, 0.2942, 0.2942], [0.3298, 0.0054, 0.0054, 0.3298, 0.3298]]
    errors = [
        MODEL.returns(policy, 30) - 49.9166,
        MODEL.returns(policy * 0 + 0.2, 30) - 2.1541,
        values.mean() / GAME.rationality - 18.9780,
        -(policy * np.log(policy)).sum(1) @ visited - 0.5127,
        policy[:, :, 0] - corner,
    ]
    yield "the solver's largest error", max(np.abs(error).max() for error in errors), 0, 1e-3
    for name, figures in (
        ("exact Q", measured(EXACT_Q, correlation, implied)),
        ("log policy", measured(np.log(policy), correlation)),
    ):
        for (key, figure), wanted in zip(figures.items(), (1, 0, 1), strict=True):
            yield f"the expert's {name}: {key}", figure, wanted - 1e-3, wanted + 1e-3
    yield "the expert's log policy: correlation with shaping left in", correlation(np.log(policy), raw=True), 0.22, 0.24


def learner_targets(means):
    """A figure is NaN if its cell was not run."""
    for cell, key, low, high in [
        ("mamql:3", "return", 0.62, np.inf),
        ("mamql:10", "return", 0.78, np.inf),
        ("mamql:300", "return", 0.85, np.inf),
        ("mamql:300", "kl", 0, 0.06),
        ("mamql:300", "correlation", 0.9, 1),
        (LONG, "max Q at the end", 0, 200),
        ("ma-airl:10", "return", 0.75, np.inf),
        ("ma-airl:10", "kl", 0, 0.3),
        ("equilibrium-fit:30", "own_gem", 0.8, 1.2),
        ("equilibrium-fit:30", "purple", 5.7, 6.3),
        ("equilibrium-fit:30", "kl", 0, 0.01),
    ]:
        yield f"{cell} {key}", means[cell, key], low, high
    yield "mamql:3 return minus clone:3", means["mamql:3", "return"] - means["clone:3", "return"], 0.08, np.inf
    ratio = means["tabular-mamql:10", "return"] / means["counts:10", "return"]
    yield "tabular-mamql:10 return over counts:10", ratio, 1.8, np.inf


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cells", nargs="*", default=CELLS, help=f"a method is one of: counts, {', '.join(METHODS)}")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3, 4])
    parser.add_argument("--small", action="store_true", help="one seed and one update, to see that it runs")
    options, correlation, means = parser.parse_args(), Correlation(), defaultdict(lambda: np.nan)
    sizes = {cell: int(cell.partition(":")[2]) for cell in options.cells}
    seeds = options.seeds[: 1 if options.small else None]
    shown = {seed: sparring.play(GAME, "bot:expert", episodes=max(sizes.values()), seed=seed).steps for seed in seeds}
    print("| method | episodes | return | KL | correlation | CPU s | also |\n" + "|---" * 7 + "|")
    for cell, size in sizes.items():
        start, data = time.process_time(), {s: x.take(x["episode"] < size) for s, x in shown.items()}
        runs = [learnt(cell, steps, seed, correlation, small=options.small) for seed, steps in data.items()]
        means |= {(cell, key): np.mean([run[key] for run in runs]) for key in runs[0]}
        spread, seconds = np.std([run["return"] for run in runs]), (time.process_time() - start) / len(runs)
        figures = (
            f"{means[cell, 'return']:.2f} ± {spread:.2f} | {means[cell, 'kl']:.3f} | {means[cell, 'correlation']:.2f}"
        )
        also = ", ".join(f"{key} {means[cell, key]:.2f}" for key in [*runs[0]][3:])
        print(f"| {cell.replace(':', ' | ')} | {figures} | {seconds:.0f} | {also} |", flush=True)
    targets = [*solver_targets(correlation), *(row for row in learner_targets(means) if not np.isnan(row[1]))]
    print("\n| target | measured | from | to | |\n" + "|---" * 5 + "|")
    for name, figure, low, high in targets:
        print(f"| {name} | {figure:.4f} | {low:g} | {high:g} | {'met' if low <= figure <= high else 'MISSED'} |")
    if not options.small and not all(low <= figure <= high for _, figure, low, high in targets):
        sys.exit(1)


if __name__ == "__main__":
    main()
