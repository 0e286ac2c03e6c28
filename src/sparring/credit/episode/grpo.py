from typing import Literal

import numpy as np
from pydantic import PositiveFloat

from sparring.credit import maths
from sparring.credit.estimator import Formula, batches, with_settings
from sparring.credit.groups import Groups, Singleton
from sparring.tables import Floats, Steps


@with_settings
class GRPO(Formula):
    """Group-normalised return: the z-score over the rollouts of one prompt and agent.

        A = (R - mean(R)) / (std(R) + eps)

    Mean and std (ddof 1) count each episode of a group and agent once, so it needs groups of two or more.

    Paper: "DeepSeekMath", arXiv:2402.03300.
    Follows: verl's and TRL's code; keeping agents apart is our own.

    Attributes:
        scale: Whose std divides: the group's, the whole batch's, or none.
        eps: Keeps the division finite.
        singleton: What a group of one gets: 0, as in TRL, or its raw return, as in verl.
        whiten: Then standardise over all rows of the batch.
    """

    grouped = True
    scale: Literal["group", "batch", "none"] = "group"
    eps: PositiveFloat = 1e-6
    singleton: Singleton = "zero"
    whiten: bool = False

    def advantages(self, steps: Steps) -> Floats:
        groups = Groups(steps)
        scores = groups.z(self.eps) if self.scale == "group" else groups.centred
        if self.scale == "batch":
            spread = maths.deviation(maths.centre(groups.returns, groups.batch), groups.batch)
            scores = scores / (np.where(spread > 0, spread, 1) + self.eps)
        scores = np.where(groups.alone & (self.singleton == "zero"), 0.0, scores)[groups.trajectory]
        return maths.whiten(scores, batches(steps)) if self.whiten else scores
