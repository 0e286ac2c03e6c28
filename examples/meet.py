"""Two walkers on a line are paid for standing close together."""

import numpy as np

from sparring.games import ArrayGame


class Meet(ArrayGame):
    agents = ("first", "second")
    moves = ("left", "stay", "right")
    ticks = 10
    scoring = "team"
    worst_return = -20.0

    def initial(self, seeds):
        return 2 * self.uniforms(seeds, 2) - 1

    def features(self, states):
        return np.stack([states, states[:, ::-1]], axis=1)  # each sees its own place first

    def advance(self, states, actions, seeds):
        states = np.clip(states + 0.1 * (actions - 1), -1, 1)
        rewards = -abs(states - states[:, ::-1])
        return states, rewards, np.zeros(len(states), bool)
