from collections.abc import Mapping
from statistics import fmean

import numpy as np
from pydantic import PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.credit.estimator import CONSTANT, ORDER, batches
from sparring.credit.groups import EpisodeFormula, Groups
from sparring.tables import Floats, first_rows


@dataclass(kw_only=True, config=STRICT)
class HADW(EpisodeFormula):
    """Difficulty-weighted GRPO: reweights each task by its mean return against that of recent batches.

        A = weight * exp(-sign(z) * (mean(R) - C)) * z

    C is the mean of the last `window` batches' mean returns, kept from call to call. The first batch uses its own.
    It is meant for returns of 0 and 1.

    Paper: arXiv:2601.08521.
    Follows: the paper's simpler variant; the window and the first anchor are our own.
    """

    claims = (ORDER, CONSTANT)  # C does not shift with the rewards, once it is from earlier batches
    weight: PositiveFloat = 1.3
    window: PositiveInt = 10
    eps: PositiveFloat = 1e-6

    def __post_init__(self) -> None:
        self._history: dict[str, list[float]] = {}

    def scores(self, groups: Groups) -> Floats:
        steps, batch = groups.steps, groups.batch
        rows = first_rows(batches(steps))
        policies = steps.arrow["policy"].take(rows).to_pylist() if "policy" in steps else [""]
        anchors = []
        for policy, mean in zip(policies, np.bincount(batch, groups.returns) / np.bincount(batch), strict=True):
            history = self._history.get(str(policy), [])
            anchors.append(fmean(history or [mean]))
            self._history[str(policy)] = [*history, float(mean)][-self.window :]
        z = groups.z(self.eps)
        return self.weight * np.exp(-np.sign(z) * (groups.mean(groups.returns) - np.array(anchors)[batch])) * z

    def state_dict(self) -> dict[str, list[float]]:
        return dict(self._history)

    def load_state_dict(self, state: Mapping[str, list[float]]) -> None:
        self._history = dict(state)
