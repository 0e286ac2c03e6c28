from pydantic.dataclasses import dataclass
from torch import Tensor

from sparring.catalogue import STRICT
from sparring.learn.losses.loss import Loss, Positions


@dataclass(frozen=True, kw_only=True, config=STRICT)
class Reinforce(Loss):
    """The plain policy gradient, -A * logprob.

    Paper: Williams 1992.
    Follows: verl's code.
    """

    def __call__(self, positions: Positions) -> tuple[Tensor, dict[str, Tensor]]:
        return -positions.advantage * positions.logprob, {}
