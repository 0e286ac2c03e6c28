from collections.abc import Collection
from difflib import SequenceMatcher
from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat

from sparring.credit import maths
from sparring.credit.chain import rewards_to_go
from sparring.credit.estimator import ORDER, Formula, Fraction, Scale, pools, with_settings
from sparring.credit.groups import Groups
from sparring.tables import Floats, Ints, Steps, first_rows

EpisodeStats = Literal["rows", "episodes"]


@with_settings
class GiGPO(Formula):
    """Group-in-group advantage: the episode's, plus a step-level one among steps with the same observation.

        A_t = (R - mean(R)) + step_weight * (G_t - mean(G over those rows))

    The observation must be the bare state, with no history or counter, or nothing ever matches.

    Paper: arXiv:2505.10978.
    Follows: the authors' code, without its penalty for invalid actions.

    Attributes:
        gamma: Discount per decision of the agent.
        step_weight: Of the second term.
        scale: With `group`, each term is divided by its std.
        episode_stats: Whether mean(R) counts each row, as the authors' code does, or each episode.
        similarity: Also match texts whose difflib ratio is this or more.
    """

    needs = ("observation",)
    grouped = True
    gamma: Fraction = 0.95
    step_weight: NonNegativeFloat = 1.0
    scale: Scale = "none"
    episode_stats: EpisodeStats = "rows"
    similarity: Fraction | None = None

    @property
    def invariances(self) -> Collection[str]:
        return [claim for claim in super().invariances if claim != ORDER or self.similarity is None]

    def advantages(self, steps: Steps) -> Floats:
        cluster = pools(steps, "observation") if self.similarity is None else _alike(steps, self.similarity)
        compare = maths.standardise if self.scale == "group" else maths.centre
        step = compare(rewards_to_go(steps, self.gamma), cluster)
        return episode_term(steps, self.scale, self.episode_stats) + self.step_weight * step


def episode_term(steps: Steps, scale: Scale, stats: EpisodeStats) -> Floats:
    """R against its group. Where there is just one value to count, the mean is taken as 0 and the std as 1."""
    groups = Groups(steps)
    weights = np.bincount(groups.trajectory) * 1.0 if stats == "rows" else np.ones(len(groups.returns))
    counted = maths.total(weights, groups.group)
    scores = np.where(counted == 1, groups.returns, maths.centre(groups.returns, groups.group, weights))
    if scale == "group":
        variance = maths.total(weights * scores**2, groups.group) / np.maximum(counted - 1, 1)
        scores = scores / (np.where(counted == 1, 1, np.sqrt(variance)) + 1e-6)
    return scores[groups.trajectory]


def _alike(steps: Steps, similarity: float) -> Ints:
    """Each text joins the oldest cluster of its pool whose first text is like it, or founds one."""
    exact = pools(steps, "observation")
    rows = first_rows(exact)
    founders: dict[int, dict[int, str]] = {}
    joined = []
    for index, (pool, text) in enumerate(zip(pools(steps)[rows], map(str, steps["observation"][rows]), strict=True)):
        known = founders.setdefault(pool, {})
        near = (key for key, first in known.items() if SequenceMatcher(None, text, first).ratio() >= similarity)
        joined.append(next(near, index))
        known.setdefault(joined[-1], text)
    return np.array(joined)[exact]
