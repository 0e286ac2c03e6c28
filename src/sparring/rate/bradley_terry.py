"""The Bradley-Terry model: i beats j with probability sigmoid(strength_i - strength_j)."""

from math import log

import numpy as np

from sparring.tables.table import Floats

ELO = 400 / log(10)  # rating points for each unit of strength
_STEPS = 200


def win_probabilities(strengths: Floats) -> Floats:
    return 0.5 + 0.5 * np.tanh((strengths[:, None] - strengths) / 2)


def fit(wins: Floats) -> Floats:
    """The likeliest strengths, with the first at 0, by Newton's method. The order of the games plays no part.

    `wins[i, j]` counts how often i beat j, and a draw is half a win each way. There is an answer only if every
    split of the players has a win in each direction, which a prior of virtual draws can ensure.
    """
    games, strengths = wins + wins.T, np.zeros(len(wins))
    for _ in range(_STEPS):
        chance = win_probabilities(strengths)
        gradient = (wins - games * chance).sum(1)
        if np.abs(gradient).max() < 1e-9 * max(games.max(), 1):
            break
        doubt = games * chance * (1 - chance)
        step = np.linalg.solve((np.diag(doubt.sum(1)) - doubt)[1:, 1:], gradient[1:])
        strengths[1:] += step / max(1.0, np.abs(step).max())  # a full step can overshoot far from the answer
    return strengths
