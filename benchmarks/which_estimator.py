"""Make the tables of docs/results/estimators.md, from audits and from comparisons.

    python benchmarks/which_estimator.py table|model|leduc [--keep FOLDER] [--small]

`table` audits every estimator that can be, and trains a table with each. `model` trains the language model.
`leduc` sets `history-baseline` against the best of all the others.
"""

import argparse
import tempfile
from itertools import product
from pathlib import Path

from workloads import MODEL

import sparring

GAMES = ("kuhn", "maze")
LEDUC = {"apart": "leduc", "merged": "openspiel:leduc_poker(suit_isomorphism=true)"}
WITH_THE_MODEL = ["grpo", "gigpo", "bipace(radius=0.1)", "qae"]


def compared(recipe, methods, folder, seeds, settings):
    if (folder / "comparison.json").exists():
        return sparring.compare(resume=folder, seeds=seeds)
    return sparring.compare(recipe, vary={"learner.estimator": methods}, seeds=seeds, settings=settings, out=folder)


def with_interval(estimate, sign=""):
    return f"{estimate.mean:{sign}.2f} ± {estimate.high - estimate.mean:.2f}" if estimate else ""


def print_table(titles, rows):
    for cells in [titles, ["---"] * len(titles), *rows]:
        print("| " + " | ".join(cells) + " |")


def audit_cells(audited, name):
    if name in audited.not_applicable:
        return ["-", "-"]
    found = audited[name]
    if found.bias is None:
        return [f"{found.alignment:.2f}", "?"]
    clear = found.intervals["bias"] and found.intervals["bias"][0] > 0
    return [f"{found.alignment:.2f}", f"**{found.bias:.4f}**" if clear else "0"]


def table(folder, small):
    audits = [sparring.audit(game, batches=10 if small else None) for game in GAMES]
    names = [found.method for found in sorted(audits[-1].methods, key=lambda found: -found.alignment)]
    trained = ["grpo"] if small else [*(name for name in names if name != "oracle"), "spo-chain", "spo-tree"]
    variants = compared("maze-table", trained, folder, 2 if small else 5, {"updates": 2} if small else {}).variants
    learnt = {variant.settings["learner.estimator"]: variant.average for variant in variants}
    rows = [
        [
            f"`{name}`",
            *(cell for audited in audits for cell in audit_cells(audited, name)),
            with_interval(learnt.get(name)),
        ]
        for name in dict.fromkeys([*names, *trained])
    ]
    print_table(
        ["estimator", *(f"{game}: {x}" for game in GAMES for x in ("alignment", "bias")), "maze: learning"], rows
    )


def model(folder, small):
    settings = {"policy.model": MODEL} | ({"updates": 1, "episodes": 8} if small else {})
    result = compared("maze-lm", WITH_THE_MODEL[: 2 if small else None], folder, 2 if small else 3, settings)
    rows = [
        [
            f"`{variant.settings['learner.estimator']}`",
            ", ".join(f"{value:.2f}" for value in variant.final.values),
            with_interval(variant.average),
            with_interval(variant.average_difference, "+"),
        ]
        for variant in result.variants
    ]
    print_table(["estimator", "final success, by seed", "mean over training", "less `grpo`'s"], rows)


def leduc(folder, small):
    rows = []
    for suits, group_size, seed in [("apart", 8, 0)] if small else product(LEDUC, (8, 1), range(3)):
        batches = 3 if small else None
        audited = sparring.audit(LEDUC[suits], episodes=256, group_size=group_size, seed=seed, batches=batches)
        oracle, ours = audited["oracle"], audited["history-baseline"]
        others = sorted((x for x in audited.methods if x not in (oracle, ours)), key=lambda x: -(x.alignment or 0))
        interval = ours.intervals["bias"]
        cells = [suits, str(group_size), str(seed), f"{oracle.alignment:.3f}", f"{ours.alignment:.3f}"]
        cells.append("{:z.4f} to {:z.4f}".format(*interval) if interval else "?")
        for other in (others[0], next(found for found in others if not found.biased)):
            closed = (ours.alignment - other.alignment) / (oracle.alignment - other.alignment)
            cells += [f"`{other.method}` {other.alignment:.3f}", f"{closed:.1%}"]
        rows.append(cells)
    against = ["best other", "gap closed", "best other without bias", "gap closed"]
    print_table(["suits", "group size", "seed", "`oracle`", "`history-baseline`", "its bias", *against], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = {"table": table, "model": model, "leduc": leduc}
    parser.add_argument("part", choices=parts)
    parser.add_argument("--keep", type=Path, help="leave the comparison in this folder, or go on with the one there")
    parser.add_argument("--small", action="store_true", help="only check that it runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        parts[options.part](options.keep or Path(scratch), options.small)


if __name__ == "__main__":
    main()
