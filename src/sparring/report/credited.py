"""Episodes with their advantages: the table's own, and those of each estimator that its columns allow."""

from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.credit.estimator import run
from sparring.credit.tokens import token_counts
from sparring.report.episodes import Episodes
from sparring.tables import Floats, Steps, sum_by

RECORDED = "recorded"
ESTIMATORS = {  # only ours, as a folder or a log must not get to name code
    "grpo": "The z-score of the episode's return in its group. All of an agent's turns get the same.",
    "rloo": "The episode's return, minus the mean of the others in its group.",
    "mars": "The reward from this turn on, minus this agent's mean.",
    "gigpo": "The episode's advantage, plus this turn against others in the group that saw the same.",
    "state-baseline": "The reward from this turn on, minus the mean of other episodes that saw the same.",
    "gae": "The critic's TD errors from this turn on.",
    "reinforce": "The reward from this turn on, with no baseline.",
}
WITHIN_GROUPS = ("grpo", "rloo", "gigpo", "ktae")
_KTAE = "The episode's z-score, plus a bonus for each token that goes with success in its group."
_KTAE_TOKENS, _KTAE_GROUP = 500_000, 64  # it runs an exact test for each token of each group


class Credit(NamedTuple):
    """One estimator's advantages.

    Attributes:
        values: One for each row, which is NaN where there is none.
        tokens: A list for each row, if the estimator is token-level.
    """

    meaning: str
    values: Floats
    tokens: Any = None

    @property
    def scale(self) -> float:
        """The size that gets the full colour. The largest would leave all others pale."""
        known = np.isfinite(self.values)
        sizes = self.values[known]
        if self.tokens is not None:
            sizes = pc.list_flatten(self.tokens.filter(known)).to_numpy(zero_copy_only=False).astype(float)
        sizes = np.abs(sizes[np.isfinite(sizes) & (sizes != 0)])
        return float(np.quantile(sizes, 0.95)) if len(sizes) else 0.0


class CreditedEpisodes(Episodes):
    """`recorded_by` names the estimator that wrote the table's own advantages."""

    def __init__(self, steps: Steps, recorded_by: str = "") -> None:
        super().__init__(steps)
        self._recorded_by = recorded_by

    @cached_property
    def credits(self) -> dict[str, Credit]:
        credits, steps = self._recorded(), self.steps
        for name, meaning in ESTIMATORS.items():
            with suppress(SparringError), np.errstate(all="ignore"):
                advantages = run(registry.build("estimator", name), steps)["advantage"]
                credits[name] = Credit(meaning, np.where(self.sound, advantages, np.nan))
        with suppress(SparringError), np.errstate(all="ignore"):
            credits |= self._ktae()
        return credits

    def _recorded(self) -> dict[str, Credit]:
        steps, by = self.steps, self._recorded_by
        column = next((name for name in ("advantage", "original_advantage") if has_numbers(steps, name)), None)
        if not column:
            return {}
        counts = self.sound & steps.flag("trained") if "trained" in steps else self.sound
        meaning = f"What training used: {by}." if by else f"The table's own column {column}."
        tokens = steps.arrow["token_advantages"] if _has_lists_of_numbers(steps, "token_advantages") else None
        return {RECORDED: Credit(meaning, np.where(counts, steps[column].astype(float), np.nan), tokens)}

    def _ktae(self) -> dict[str, Credit]:
        """Of the agents that have tokens, whose opponents may have none."""
        counts = token_counts(self.steps) if _has_lists_of_numbers(self.steps, "tokens") else np.zeros(1)
        if not 0 < counts.sum() <= _KTAE_TOKENS or self.peers[1].max() > _KTAE_GROUP:
            return {}
        own = self.sound & (sum_by(self.trajectory, counts) > 0)[self.trajectory]
        if not own.any():
            return {}
        columns, places = run(registry.build("estimator", "ktae"), self.steps.take(own)), np.cumsum(own) - 1
        tokens = columns["token_advantages"].take(pa.array(places, mask=~own))
        return {"ktae": Credit(_KTAE, np.where(own, columns["advantage"][places], np.nan), tokens)}


def has_numbers(steps: Steps, column: str) -> bool:
    numeric = column in steps and _is_numeric(steps.arrow[column].type)
    return numeric and bool(np.isfinite(steps[column].astype(float)).any())


def _has_lists_of_numbers(steps: Steps, column: str) -> bool:
    kind = steps.arrow[column].type if column in steps else pa.null()
    return (pa.types.is_list(kind) or pa.types.is_large_list(kind)) and _is_numeric(kind.value_type)


def _is_numeric(kind: pa.DataType) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind))
