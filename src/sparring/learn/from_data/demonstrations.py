"""The valid moves of a step table, in the form in which a policy scores them."""

import logging
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from sparring.credit.tokens import token_counts
from sparring.errors import SparringError
from sparring.learn.from_data.repeats import repeated
from sparring.learn.learner import Lesson
from sparring.learn.networks.learner import check_agents, taught_layout
from sparring.learn.networks.transitions import Trajectories
from sparring.policies.interface import HasLogits, Trainable
from sparring.policies.network.policy import Network
from sparring.tables import Steps
from sparring.tables.table import Ints


class Encoded:
    """For a network, which is so quick that reading a table at every step would be most of the work.

    Attributes:
        sizes: At how many positions of each row the policy has a say.
    """

    def __init__(self, policy: Network, steps: Steps, lesson: Lesson) -> None:
        trajectories = check_agents(Trajectories(steps, taught_layout(policy, lesson), 1.0), lesson)
        rows = trajectories.rows.take(_valid_rows(trajectories.steps))
        self._policy, self._columns, self.sizes = policy, (*rows.now, rows.action), np.ones(len(rows), np.int64)

    def logprobs(self, rows: Ints) -> Iterator[Tensor]:
        """Of all their positions, in parts that each have their own graph."""
        *now, action = (column.index_select(0, torch.from_numpy(rows)) for column in self._columns)
        yield self._policy.head(*now).log_prob(action)


class Repeated:
    """The same for a language model or a table."""

    def __init__(self, policy: HasLogits, steps: Steps, lesson: Lesson) -> None:
        own = repeated(policy, steps, lesson.games)
        self._policy, self._steps = policy, own.take(_valid_rows(own))
        _report_long_replies(policy, self._steps)
        owners = np.repeat(np.arange(len(self._steps)), token_counts(self._steps))
        self.sizes = np.bincount(owners[policy.open_positions(self._steps)], minlength=len(self._steps))

    def logprobs(self, rows: Ints) -> Iterator[Tensor]:
        return (scores.logprob for scores in self._policy.score(self._steps.take(rows), entropy=False))


def demonstrations(policy: Trainable, steps: Steps, lesson: Lesson) -> Encoded | Repeated:
    if isinstance(policy, Network):
        return Encoded(policy, steps, lesson)
    if isinstance(policy, HasLogits):
        return Repeated(policy, steps, lesson)
    raise SparringError("Only hf:NAME, network and trainable-table learn from data.")


def _report_long_replies(policy: HasLogits, steps: Steps) -> None:
    """A model that has learnt them would be cut off, which is an invalid move."""
    lengths, limit = token_counts(steps), getattr(policy, "max_new_tokens", None)
    if limit and (count := int((lengths > limit).sum())):
        logging.getLogger(__name__).warning(
            f"{count:,} of {len(lengths):,} replies are longer than the {limit} tokens that this model may write in "
            f"play. Set policy.max_new_tokens={lengths.max()}."
        )


def _valid_rows(steps: Steps) -> Ints:
    if not len(rows := np.flatnonzero(~steps.flag("invalid"))):
        raise SparringError("Every move in the data, or in its held-out part, is invalid. There is nothing to imitate.")
    return rows
