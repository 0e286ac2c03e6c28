from collections.abc import Collection
from typing import Annotated, Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import Field

from sparring.credit import maths
from sparring.credit.estimator import ORDER, SHIFT, Formula, with_settings
from sparring.credit.groups import Groups
from sparring.credit.tokens import masked
from sparring.tables import Floats, Steps


@with_settings
class BestOfGroup(Formula):
    """Rejection sampling: keeps each group's best episode and masks the rest, so the loss `reinforce` clones it.

        A = 1 in a kept episode; no other token is in the loss

    It takes the best episode of each group, then the best share `keep` of those, rounded up, and then only those that
    reach `min_return`. Among equals the lowest id wins. Each agent of each game is filtered by itself, and an invalid
    action is never kept.

    Paper: arXiv:2410.08115.
    Follows: the authors' code for the three filters, which we did not run. The rounding is our own.

    Attributes:
        keep: The share of the groups whose best episode is kept.
        min_return: Without it, a group in which every episode failed has one of them cloned too.
    """

    grouped = True
    clones = True
    keep: Annotated[float, Field(gt=0, le=1)] = 1.0
    min_return: float | None = None

    @property
    def invariances(self) -> Collection[str]:
        return (ORDER, SHIFT) if self.min_return is None else (ORDER,)

    def advantages(self, steps: Steps) -> dict[str, Any]:
        groups = Groups(steps)
        kept = self._kept(groups)[groups.trajectory] & ~steps.flag("invalid")
        return masked(steps, kept * 1.0)

    def _kept(self, groups: Groups) -> NDArray[np.bool_]:
        place, agent = _places(groups), groups.steps.ids("policy", "game", "agent")[groups.first]
        kept = maths.rank(place, groups.group) == 0
        room = np.ceil((self.keep * maths.count(agent[kept])).round(9))
        kept[kept] = maths.rank(place[kept], agent[kept]) < room
        return kept if self.min_return is None else kept & (_returns(groups) >= self.min_return)


def _returns(groups: Groups) -> Floats:
    return groups.returns.round(9)  # ten rewards of 0.1 reach 1


def _places(groups: Groups) -> Floats:
    """Each trajectory's place by falling return. Ties go by id, so that the order of the rows plays no part."""
    keys = [(name, "ascending") for name in ("episode", "group") if name in groups.steps]
    ids = groups.steps.arrow.select([name for name, _ in keys]).take(groups.first)
    by_id = pc.sort_indices(ids, sort_keys=keys).to_numpy()
    return np.argsort(by_id[np.argsort(-_returns(groups)[by_id], kind="stable")]).astype(np.float64)
