"""For each method for networks and tables, the baseline that it claims to beat. `baselines.py` runs them."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

Side = Callable[[int, Path, bool], float]  # from a seed, an empty folder and whether to be brief, to the measure


class Claim(NamedTuple):
    """A method and its baseline, which get the same seeds and the same budget. Both names are Markdown."""

    method: str
    baseline: str
    game: str
    measure: str
    run_method: Side
    run_baseline: Side
    lower_is_better: bool = False
