import numpy as np
from pydantic import PositiveFloat

from sparring.credit import maths
from sparring.credit.chain import Chain
from sparring.credit.estimator import Formula, with_settings
from sparring.tables import Floats, Steps, combine


@with_settings
class DayBaseline(Formula):
    """Per-timestep normalised return: the clipped z-score over all of the batch's decisions at one step.

        A_t = clip((R - mean(R)) / (std(R) + 1e-8), -clip, clip)

    Mean and std (ddof 0) take every t-th decision of an agent in a game, across agents and groups. In the paper's
    markets a step is a day.

    Paper: "Agent Bazaar", arXiv:2605.17698, which calls it REINFORCE++.
    Follows: the authors' code.

    Attributes:
        clip: The largest size of an advantage.
    """

    clip: PositiveFloat = 3.0

    def advantages(self, steps: Steps) -> Floats:
        chain = Chain.of(steps)
        day = combine(steps.ids("policy", "game"), chain.index)
        centred = maths.centre(maths.total(steps["reward"], chain.trajectory), day)
        return np.clip(centred / (maths.deviation(centred, day, ddof=0) + 1e-8), -self.clip, self.clip)
