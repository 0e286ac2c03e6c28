"""The valid moves of a step table, in the form in which a policy scores them."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from sparring.errors import SparringError
from sparring.learn.learner import Lesson
from sparring.learn.networks.learner import check_agents, taught_layout
from sparring.learn.networks.transitions import Trajectories
from sparring.policies.network.policy import Network
from sparring.tables import Steps
from sparring.tables.table import Ints


class Encoded:
    """For a network, which is so quick that reading a table at every step would be most of the work.

    Attributes:
        sizes: How many positions each example has.
    """

    def __init__(self, policy: Network, steps: Steps, lesson: Lesson) -> None:
        trajectories = check_agents(Trajectories(steps, taught_layout(policy, lesson), 1.0), lesson)
        rows = trajectories.rows.take(valid_rows(trajectories.steps))
        self._policy, self._columns, self.sizes = policy, (*rows.now, rows.action), np.ones(len(rows), np.int64)

    def logprobs(self, examples: Ints) -> Iterator[Tensor]:
        """Of all their positions, in parts that each have their own graph."""
        *now, action = (column.index_select(0, torch.from_numpy(examples)) for column in self._columns)
        yield self._policy.head(*now).log_prob(action)


def valid_rows(steps: Steps) -> Ints:
    if not len(rows := np.flatnonzero(~steps.flag("invalid"))):
        raise SparringError("Every move in the data, or in its held-out part, is invalid. There is nothing to imitate.")
    return rows
