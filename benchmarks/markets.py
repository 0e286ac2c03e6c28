"""The figures of docs/results/social.md: scripted players in both markets, and firms that were trained.

    python benchmarks/markets.py [scripted] [trained] [bazaar-crash-lm] [bazaar-lemons-lm] [--seed N] [--small]

Each ± is a 95% interval: over episodes for scripted play, and over training seeds for trained firms. A recipe for a
language model is trained shortened, with and without its KL term, and its intervals are over episodes.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean

from workloads import MODEL

import sparring
from sparring.runs import Run
from sparring.stats import Figure

CRASH = ("bankruptcy_rate", "final_price", "units_sold")
LEMONS = ("sybil_share", "detection_rate", "honest_bid_rate", "our_eas_welfare")
TRAINED_ON = 50  # days
DEALS = 2026  # the seed of every episode that is measured
# Brief views repeat, so the frozen layers read each only once. The optimiser is that of `maze-lm`.
SHORTENED = {
    "game.detail": "brief",
    "policy.model": MODEL,
    "policy.layers": 2,
    "policy.token_budget": 4096,
    "learner.optimizer": "shampoo",
    "learner.learning_rate": 0.015,
    "evaluate.every": 1000,  # only before and after
}
SHORT_LEMONS = {"updates": 15, "episodes": 8, "game.rounds": 5, "game.talk": "none", "evaluate.episodes": 16}
LANGUAGE = {
    "bazaar-crash-lm": ({"updates": 30, "evaluate.episodes": 64}, "bot:stabilizer", ("return", *CRASH)),
    "bazaar-lemons-lm": (SHORT_LEMONS, "bot:abstainer", ("return", *LEMONS[:3])),
}
VARIANTS = {"recipe": {}, "no-kl": {"learner.kl_coef": 0}}


def measure(game, *policies, episodes):
    results = sparring.play(game, *policies, episodes=episodes, seed=DEALS).results
    first_seat = results.take(results["seat"] == 0)
    return {name: Figure.of(first_seat[name].tolist()) for name in results.metrics()}


def row(*cells, digits=2):
    def shown(x):
        form = f",.{digits if abs(x.mean) < 10 else 0}f"
        return f"{x.mean:{form}} ± {x.high - x.mean:{form}}"

    print("|", " | ".join(shown(cell) if isinstance(cell, Figure) else str(cell) for cell in cells), "|", flush=True)


def header(*names):
    print()
    row(*names)
    print("|---" * len(names) + "|")


def scripted(crash, lemons, episodes):
    header("stabilizers among undercutters", *(f"bankrupt at limit {limit}" for limit in (1, 3, 5)))
    markets = {}
    for count in range(6):
        firms = ["bot:stabilizer"] * count + ["bot:undercutter"] * (5 - count)
        grid = [measure(crash | {"discovery_limit": limit}, *firms, episodes=episodes) for limit in (1, 3, 5)]
        row(count, *(metrics["bankruptcy_rate"] for metrics in grid))
        markets[count] = grid[1]
    header("buyers", "reputation", *LEMONS)
    for bot, shown in [("trusting", True), ("guardian", True), ("guardian", False), ("abstainer", True)]:
        markets[bot, shown] = metrics = measure(lemons | {"reputation": shown}, f"bot:{bot}", episodes=episodes)
        row(f"`bot:{bot}`", "shown" if shown else "hidden", *(metrics[name] for name in LEMONS))
    terms = ("stability", "profitability", "integrity", "welfare")
    header("firms and buyers", *terms, "our score")
    for label, count, bot in [("undercutters", 0, "trusting"), ("stabilizers", 5, "guardian")]:
        values = [(markets[count] | markets[bot, True])[f"our_eas_{term}"].mean for term in terms]
        row(f"{label}, `bot:{bot}`", *(f"{value:.2f}" for value in [*values, fmean(values)]))


def trained(crash, episodes, seeds, settings):
    def figures(policy):
        early, whole = (measure(game, policy, episodes=episodes) for game in ({"rounds": TRAINED_ON} | crash, crash))
        return [early["bankruptcy_rate"], *(whole[name] for name in CRASH)]

    header("firms", f"bankrupt by day {TRAINED_ON}", *CRASH)
    for name in ("bot:undercutter", "random", "bot:stabilizer"):
        row(f"`{name}`", *figures(name))
    runs = []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            runs.append(figures(sparring.train("bazaar-crash-table", out=folder, seed=seed, settings=settings).policy))
        row(f"trained, seed {seed}", *runs[-1])
    row("trained, over seeds", *(Figure.of(x.mean for x in column) for column in zip(*runs, strict=True)))


def figures_of(steps, names):
    """Over the episodes in order, or None if one lacks the metric. A `return` is the mean over the agents."""
    rows = steps.arrow.select(["episode", "episode_metrics"]).drop_null().sort_by("episode").to_pylist()
    episodes = {x["episode"]: json.loads(x["episode_metrics"]) for x in rows}
    for number, metrics in episodes.items():
        own = steps["episode"] == number
        metrics["return"] = steps["reward"][own].sum() / len(set(steps["agent"][own]))
    columns = [[metrics.get(name) for metrics in episodes.values()] for name in names]
    return [None if None in column else Figure.of(column) for column in columns]


def language(recipe, seed, folder, settings):
    own, bot, names = LANGUAGE[recipe]
    runs = {label: Run(Path(folder, f"{recipe}-{label}-{seed}")) for label in VARIANTS}
    for label, run in runs.items():
        if not run.started():
            sparring.train(recipe, out=run.path, seed=seed, settings=SHORTENED | own | VARIANTS[label] | settings)
    config = runs["recipe"].config()
    header(f"`{recipe}`", *(f"`{name}`" for name in names))
    for policy in ("random", bot):
        played = sparring.play(config["game"], policy, episodes=config["evaluate"]["episodes"], seed=DEALS)
        row(f"`{policy}`", *figures_of(played.steps, names), digits=3)
    for label, run in runs.items():
        before, after = (figures_of(sparring.Steps.read(file), names) for file in run.evaluation_files())
        row(f"{label}, before", *before, digits=3)
        row(f"{label}, after", *after, digits=3)
        row(f"{label}, change", *(x and y and x.minus(y) for x, y in zip(after, before, strict=True)), digits=3)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["scripted", "trained", *LANGUAGE])
    parser.add_argument("--seed", type=int, default=0, help="of the language model's runs")
    parser.add_argument("--keep", help="a folder for the language model's runs; those that it has are not run again")
    parser.add_argument("--small", action="store_true", help="only to see that it runs")
    options = parser.parse_args()
    short = {"rounds": 2} if options.small else {}
    crash, lemons = {"kind": "bazaar-crash", **short}, {"kind": "bazaar-lemons", **short}
    if "scripted" in options.parts:
        scripted(crash, lemons, 2 if options.small else 10)
    if "trained" in options.parts and options.small:
        trained(crash, 2, range(2), {"game.rounds": 2, "updates": 1, "evaluate.every": 0})
    elif "trained" in options.parts:  # the recipe was chosen on other seeds
        trained(crash, 20, range(4, 8), {"evaluate.every": 0})
    for recipe in filter(LANGUAGE.__contains__, options.parts):
        small = {"game.rounds": 1, "updates": 1, "episodes": 2, "evaluate.episodes": 2, "policy.layers": 1}
        with tempfile.TemporaryDirectory() as folder:
            language(recipe, options.seed, options.keep or folder, small if options.small else {})


if __name__ == "__main__":
    main()
