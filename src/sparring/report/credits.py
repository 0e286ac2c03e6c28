"""The advantages that the viewer switches between. Each is computed on the whole table, before any sampling."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.credit.estimator import run
from sparring.tables import Steps
from sparring.tables.table import Floats

RECORDED = "recorded"
ESTIMATORS = {  # only ours, as a folder or a log must not get to name code
    "grpo": "The episode's return against the others in its group. All of an agent's turns get the same.",
    "rloo": "The episode's return, less the mean of the others in its group.",
    "mars": "The reward from this turn on, less this agent's mean.",
    "gigpo": "The episode's advantage, plus this turn against others in the group that saw the same.",
    "state-baseline": "The reward from this turn on, less the mean of other episodes that saw the same.",
    "gae": "The critic's surprises from this turn on.",
    "reinforce": "The reward from this turn on, with no baseline.",
}

WITHIN_GROUPS = ("grpo", "rloo", "gigpo")


class Credit(NamedTuple):
    """`values` has one for each row, which is NaN where there is none."""

    meaning: str
    values: Floats

    @property
    def scale(self) -> float:
        """The size that gets the full colour. The largest would leave all others pale."""
        sizes = np.abs(self.values[np.isfinite(self.values) & (self.values != 0)])
        return float(np.quantile(sizes, 0.95)) if len(sizes) else 0.0


def credits(steps: Steps, recorded_by: str = "") -> dict[str, Credit]:
    """The table's own advantages if it has any, and those of each estimator that its columns allow."""
    sound, found = ~steps.in_failed_episode(), {}
    for name in [name for name in ("advantage", "original_advantage") if has_numbers(steps, name)][:1]:
        trained = steps.flag("trained") if "trained" in steps else True
        meaning = f"What training used: {recorded_by}." if recorded_by else f"The table's own column {name}."
        found[RECORDED] = Credit(meaning, np.where(sound & trained, steps[name].astype(float), np.nan))
    for name, meaning in ESTIMATORS.items():
        with suppress(SparringError), np.errstate(all="ignore"):
            advantages = run(registry.build("estimator", name), steps)["advantage"]
            found[name] = Credit(meaning, np.where(sound, advantages, np.nan))
    return found


def has_numbers(steps: Steps, column: str) -> bool:
    kind = steps.arrow[column].type if column in steps else pa.null()
    numeric = pa.types.is_floating(kind) or pa.types.is_integer(kind)
    return numeric and bool(np.isfinite(steps[column].astype(float)).any())
