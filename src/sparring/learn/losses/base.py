"""What every policy loss shares: its input, and how its terms are summed."""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

import numpy as np
from pydantic import PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor

from sparring.core.registry import STRICT
from sparring.tables.table import Floats, Ints

Aggregate = Literal["token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]


class Positions(NamedTuple):
    """Flat arrays with no padding. Only `logprob` has a gradient."""

    logprob: Tensor
    old_logprob: Tensor
    advantage: Tensor
    shared_log_ratio: Tensor | None = None  # of the turn or episode that the position is in

    def ratio(self) -> Tensor:
        """The probability now, over that under the weights which sampled it."""
        if self.shared_log_ratio is None:
            return (self.logprob - self.old_logprob).clamp(-20, 20).exp()
        # The value is the shared one, but each token keeps its own gradient, and with it its own advantage.
        return (self.shared_log_ratio.clamp(max=10) + (self.logprob - self.logprob.detach())).exp()


@dataclass(frozen=True, kw_only=True, config=STRICT)
class Loss(ABC):
    """A policy term, with the rule that sums it.

    Attributes:
        aggregate: A *sequence* is one agent's whole episode. The `token-sum` kinds keep the direction of the
            true gradient; `seq-mean-token-mean` shrinks long episodes. Follows verl's code.
        divisor: The constant that `seq-mean-token-sum-norm` divides by.
    """

    corrects_sampler = False
    aggregate: Aggregate = "token-mean"
    divisor: PositiveInt | None = None

    def __post_init__(self) -> None:
        if self.aggregate == "seq-mean-token-sum-norm" and self.divisor is None:
            raise ValueError("seq-mean-token-sum-norm needs a divisor")

    @abstractmethod
    def __call__(self, positions: Positions) -> tuple[Tensor, dict[str, Tensor]]:
        """The term to minimise at each position, and per-position values whose means are logged."""

    @property
    def shares_ratio(self) -> bool:
        return False

    def shared_log_ratio(self, gap: Floats, turn: Ints, sequence: Ints) -> Floats:
        """From each position's own log-ratio, the one that it shares with others."""
        return gap

    def weights(self, sequence: Ints) -> Floats:
        """The weight of each position, given the sequence that it belongs to.

        These are fixed once for the whole update, so any split into passes gives the same gradient.
        """
        length = np.bincount(sequence)
        sequences = int(np.count_nonzero(length))
        divisors: dict[str, int | Ints] = {
            "token-mean": len(sequence),
            "token-sum": 1,
            "seq-mean-token-mean": sequences * length[sequence],
            "seq-mean-token-sum": sequences,
            "seq-mean-token-sum-norm": sequences * (self.divisor or 1),
        }
        return np.ones(len(sequence)) / divisors[self.aggregate]
