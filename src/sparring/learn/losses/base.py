"""The interfaces of a policy loss and of a further loss term, and what both are given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor

from sparring.core.registry import STRICT
from sparring.learn.schedule import Schedule
from sparring.tables.table import Floats, Ints

Aggregate = Literal[
    "token-mean",
    "token-sum",
    "seq-mean-token-mean",
    "seq-mean-token-sum",
    "seq-mean-token-sum-norm",
    "seq-mean-block-sum",
    "state-mean",
    "state-sum",
    "state-weighted-mean",
]


class Positions(NamedTuple):
    """What a loss term is given: flat tensors with no padding. A position is a token, or else a whole decision.

    The fields from `entropy` on are filled only for a term that names them in its `needs`. For a term that needs a
    distribution, a position is always a whole decision.

    Attributes:
        logprob: [positions] Of what was sampled, at the present weights. It has a gradient.
        old_logprob: [positions] The same before this update's first step.
        advantage: [positions]
        shared_log_ratio: [positions] Of the turn or episode that the position is in, if the loss shares one.
        entropy: [positions] It has a gradient.
        ref_logprob: [positions] Under the reference, the policy that training started from.
        distribution: [positions, actions] The log-probability of each legal action, in the order of the row's
            `legal`. It has a gradient. Padding is -10,000, so that its probability is 0 and no product is NaN.
        ref_distribution: [positions, actions] The same under the reference.
        old_distribution: [positions, actions] The same before this update's first step.
        action_advantages: [positions, actions] The mean advantage of each legal action, over the batch's rows with this
            agent and input. It is 0 for one that none of them took.
        legal: [positions, actions] False in the padding. It comes with any of these four.
        columns: [positions] for each other name in `needs`, which is a column of the step table.
        current: Gives the value that a setting of the type `Schedule` has in this update.
    """

    logprob: Tensor
    old_logprob: Tensor
    advantage: Tensor
    shared_log_ratio: Tensor | None = None
    entropy: Tensor | None = None
    ref_logprob: Tensor | None = None
    distribution: Tensor | None = None
    ref_distribution: Tensor | None = None
    legal: Tensor | None = None
    columns: Mapping[str, Tensor] = {}
    old_distribution: Tensor | None = None
    action_advantages: Tensor | None = None
    current: Callable[[Schedule], float] = lambda schedule: schedule.start

    def ratio(self) -> Tensor:
        """The importance ratio: the probability now, over that under the old weights."""
        if self.shared_log_ratio is None:
            return (self.logprob - self.old_logprob).clamp(-20, 20).exp()
        # The value is the shared one, but each token keeps its own gradient, and with it its own advantage.
        return (self.shared_log_ratio.clamp(max=10) + (self.logprob - self.logprob.detach())).exp()


@dataclass(frozen=True, kw_only=True, config=STRICT)
class Term(ABC):
    """A term that is added to the policy loss, such as a regulariser. Its positions are weighted as the loss's are.

    Attributes:
        needs: The optional fields of `Positions` that it reads, and any columns of the step table.
        coef: Multiplies the term. A number, or a schedule such as {start=0.1, end=0}.
    """

    needs: ClassVar[tuple[str, ...]] = ()
    coef: Schedule = 1.0  # type: ignore[assignment]

    @abstractmethod
    def __call__(self, positions: Positions) -> tuple[Tensor, dict[str, Tensor]]:
        """The value to minimise at each position, and per-position values whose means are logged."""


@dataclass(frozen=True, kw_only=True, config=STRICT)
class Loss(ABC):
    """A policy loss, with the rule that aggregates it over a batch.

    Attributes:
        needs: As for a `Term`.
        aggregate: A *sequence* is one agent's whole episode. The `token-sum` kinds keep the direction of the
            true gradient; `seq-mean-token-mean` shrinks long episodes. Follows verl's code. `seq-mean-block-sum`
            adds up the means of a sequence's blocks, which are its rows or `blockwise`'s parts of them. Under our own
            `state-` kinds the rows with the same input and action are merged into one with their mean advantage.
            Each distinct input then counts once, however rare, or in `state-weighted-mean` as often as it came.
        divisor: The constant that `seq-mean-token-sum-norm` divides by.
    """

    needs: ClassVar[tuple[str, ...]] = ()
    corrects_sampler = False
    aggregate: Aggregate = "token-mean"
    divisor: PositiveInt | None = None

    def __post_init__(self) -> None:
        if self.aggregate == "seq-mean-token-sum-norm" and self.divisor is None:
            raise ValueError("seq-mean-token-sum-norm needs a divisor")

    @abstractmethod
    def __call__(self, positions: Positions) -> tuple[Tensor, dict[str, Tensor]]:
        """The value to minimise at each position, and per-position values whose means are logged."""

    @property
    def shares_ratio(self) -> bool:
        return False

    @property
    def by_state(self) -> bool:
        """Whether it is given merged rows, of which those of one state are a sequence."""
        return self.aggregate.startswith("state-")

    def shared_log_ratio(self, gap: Floats, turn: Ints, sequence: Ints) -> Floats:
        """From each position's own log-ratio, the one that it shares with others."""
        return gap

    def weights(self, sequence: Ints, block: Ints) -> Floats:
        """The weight of each position, given the sequence and the block that it belongs to.

        These are fixed once for the whole update, so any split into micro-batches gives the same gradient.
        """
        length = np.bincount(sequence)
        sequences = int(np.count_nonzero(length))
        divisors: dict[str, int | Ints] = {
            "token-mean": len(sequence),
            "token-sum": 1,
            "seq-mean-token-mean": sequences * length[sequence],
            "seq-mean-token-sum": sequences,
            "seq-mean-token-sum-norm": sequences * (self.divisor or 1),
            "seq-mean-block-sum": sequences * np.bincount(block)[block],
            "state-mean": sequences,
            "state-sum": 1,
            "state-weighted-mean": 1,  # the merged rows carry their shares
        }
        return np.ones(len(sequence)) / divisors[self.aggregate]
