import numpy as np


class TurnCentred:
    """Take off the mean reward at each turn of a group, and then sum what is left to the end."""

    needs = ("group", "turn")
    invariances = ("row-order",)

    def __call__(self, steps):
        pool = steps.ids("policy", "group", "agent", "turn")  # numbers the distinct keys 0, 1, ...
        centred = steps["reward"] - (np.bincount(pool, steps["reward"]) / np.bincount(pool))[pool]
        trajectory, advantage, later = steps.trajectories(), np.zeros(len(steps)), np.zeros(len(steps))
        for turn in np.unique(steps["turn"])[::-1]:
            rows = steps["turn"] == turn
            later[trajectory[rows]] += centred[rows]
            advantage[rows] = later[trajectory[rows]]
        return {"advantage": advantage}
