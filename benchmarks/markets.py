"""The figures of docs/results/social.md: scripted players in both markets, and firms that were trained.

    python benchmarks/markets.py [scripted] [trained] [--small]

Each ± is a 95% interval: over episodes for scripted play, and over training seeds for trained firms.
"""

import argparse
import tempfile
from statistics import fmean

import sparring
from sparring.stats import Figure

CRASH = ("bankruptcy_rate", "final_price", "units_sold")
LEMONS = ("sybil_share", "detection_rate", "honest_bid_rate", "our_eas_welfare")
TRAINED_ON = 50  # days
DEALS = 2026  # the seed of every episode that is measured


def measure(game, *policies, episodes):
    results = sparring.play(game, *policies, episodes=episodes, seed=DEALS).results
    first_seat = results.take(results["seat"] == 0)
    return {name: Figure.of(first_seat[name].tolist()) for name in results.metrics()}


def row(*cells):
    def shown(x):
        digits = 2 if x.mean < 10 else 0
        return f"{x.mean:,.{digits}f} ± {x.high - x.mean:,.{digits}f}"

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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["scripted", "trained"])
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


if __name__ == "__main__":
    main()
