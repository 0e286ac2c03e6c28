"""Battles among 59 agents with long names, and their records as a plain loop counts them."""

import csv
import random
from collections import Counter, defaultdict

from tests.helpers import reference_file

MAKERS = ["Airoboros", "Chronos-Hermes", "Code Llama Instruct", "command-nightly", "Open-Assistant StableLM SFT"]


def generated():
    """Rows of (left, right, winner, prompt). Some pairs never meet."""
    draw, names = random.Random(0), [f"{MAKERS[n % 5]} v{n // 5} ({n + 3}B, 16k context)" for n in range(59)]
    rows = []
    for _ in range(6000):
        left, right = draw.sample(range(59), 2)
        winner = draw.choices(["left", "tie", "right"], [left + 5, 15, right + 5])[0]
        rows.append({"left": names[left], "right": names[right], "winner": winner, "prompt": draw.randrange(13)})
    return rows


def real():
    with reference_file("logs/llmfao-judge-battles.csv").open(encoding="utf-8") as file:
        return [{key: row[key] for key in ("left", "right", "winner", "prompt")} for row in csv.DictReader(file)]


def counted(rows):
    """For each ordered pair that met, the first one's wins, draws and losses."""
    tally = defaultdict(Counter)
    for row in rows:
        for own, other in [("left", "right"), ("right", "left")]:
            tally[row[own], row[other]][{own: "won", other: "lost", "tie": "drew"}[row["winner"]]] += 1
    return {pair: (ends["won"], ends["drew"], ends["lost"]) for pair, ends in tally.items()}
