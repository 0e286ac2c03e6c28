"""A step table as the loss sees it: flat arrays, with one entry for each position."""

import numpy as np

from sparring.credit import maths
from sparring.credit.tokens import Tokens
from sparring.tables import Steps


class Batch:
    """A position is a token, or a whole decision where there are no tokens.

    Attributes:
        turn, sequence: The row, and the agent's episode, that each position is in.
        sampled: Its log-probability when it was sampled.
        counted: Whether it is in the loss at all.
        won: Whether it is part of a valid move, in an episode with a return above 0.
    """

    def __init__(self, steps: Steps) -> None:
        tokens = Tokens(steps, "token_logprobs")
        self.steps, self.turn = steps, tokens.row
        self.sequence = steps.trajectories()[self.turn]
        self.sampled = tokens["token_logprobs"] if "token_logprobs" in steps else steps["logprob"]
        self.advantage = tokens["token_advantages"] if "token_advantages" in steps else steps["advantage"][self.turn]
        self.counted = tokens["token_mask"].astype(bool) if "token_mask" in steps else np.ones(len(self.turn), bool)
        won = (maths.total(steps["reward"], steps.trajectories()) > 0) & ~steps.flag("invalid")
        self.won = self.counted & won[self.turn]

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Values for the counted positions, with 0 for the others."""
        whole = np.zeros(len(self.counted))
        whole[self.counted] = values
        return whole


def penalise_invalid(steps: Steps, penalty: float) -> Steps:
    """An invalid move is never credited with what a retry or a substitute earned."""
    invalid = steps.flag("invalid")
    if "token_advantages" in steps:
        tokens = Tokens(steps, "token_advantages")
        values = tokens["token_advantages"]
        return steps.with_columns(tokens.columns(np.where(invalid[tokens.row], values.clip(max=0) - penalty, values)))
    values = steps["advantage"]
    return steps.with_columns({"advantage": np.where(invalid, values.clip(max=0) - penalty, values)})
