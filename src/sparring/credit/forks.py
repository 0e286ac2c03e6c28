"""Where episodes fork into a tree of rollouts, and which tokens of a branch are its own.

An estimator that needs `parent_episode` has `forks(moves)`, which gives the forks of a line in the order of play.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparring.credit.tokens import as_lists, token_counts
from sparring.tables import Floats, Ints, Steps


class Move(NamedTuple):
    """A row of an episode. `tokens` is how many positions it has in the loss: 0 for another policy's."""

    agent: str
    tokens: int


class Fork(NamedTuple):
    """The point before one token of one row, and how many lines go on from there, the old one included."""

    turn: int
    token: int
    width: int


def point(turn: Any, token: Any) -> Any:
    """A number that orders the tokens of an episode. That of a row's first token is its turn."""
    return turn + token / (token + 1)


def token_points(steps: Steps) -> tuple[Ints, Floats]:
    """[tokens] The row that each is in, and its point."""
    counts = token_counts(steps)
    row = np.repeat(np.arange(len(steps)), counts)
    return row, point(steps.turns()[row], np.arange(len(row)) - (np.cumsum(counts) - counts)[row])


def own_tokens(steps: Steps) -> pa.Array:
    """A `token_mask` without the rows that a branch only repeats."""
    counts, repeated = token_counts(steps), steps.turns() < steps.arrow["parent_turn"].cast(pa.float64()).to_numpy()
    return as_lists(np.repeat(~repeated, counts), counts)


def episode_name(episode: Any) -> str:
    """`episode` and `parent_episode` may differ in type. With nulls, pandas makes whole numbers into floats."""
    return str(int(episode) if isinstance(episode, float) and episode.is_integer() else episode)
