from typing import Literal

import numpy as np
from pydantic import PositiveFloat
from pydantic.dataclasses import dataclass

from sparring.catalogue import STRICT
from sparring.credit.estimator import Formula
from sparring.credit.maths import centre, deviation, total_rewards
from sparring.tables import Steps
from sparring.tables.table import Floats, first_rows


@dataclass(frozen=True, kw_only=True, config=STRICT)
class GRPO(Formula):
    """An episode's return against the same seat's other tries at the same deal.

        A = (R - mean(R)) / (std(R) + eps)

    Mean and std (ddof 1) count each episode of a group and agent once, so it needs groups of two or more.

    "DeepSeekMath", arXiv:2402.03300. Follows verl's and TRL's code; keeping seats apart is our own.

    Attributes:
        scale: Whose std divides: the group's, the whole batch's, or none.
        eps: Keeps the division finite.
        singleton: What a group of one gets: 0, as in TRL, or its raw return, as in verl.
    """

    scale: Literal["group", "batch", "none"] = "group"
    eps: PositiveFloat = 1e-6
    singleton: Literal["zero", "raw"] = "zero"

    def advantages(self, steps: Steps) -> Floats:
        trajectory = steps.trajectories()  # [rows]
        first = first_rows(trajectory)  # [trajectories]
        cohort = steps.ids("game", "group", "agent", "policy")[first]
        returns = total_rewards(steps)
        advantage = centre(returns, cohort)
        pool = steps.ids("policy")[first] if self.scale == "batch" else cohort
        spread = deviation(centre(returns, pool), pool)
        if self.singleton == "raw":
            alone = np.bincount(cohort)[cohort] == 1
            advantage[alone] = returns[alone]
            spread[alone & (spread == 0)] = 1
        return (advantage if self.scale == "none" else advantage / (spread + self.eps))[trajectory]
