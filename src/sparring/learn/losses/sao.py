from pydantic import NonNegativeFloat
from pydantic.dataclasses import dataclass
from torch import Tensor

from sparring.catalogue import STRICT
from sparring.learn.losses.loss import Loss, Positions


@dataclass(frozen=True, kw_only=True, config=STRICT)
class SAO(Loss):
    """For a stale sampler: weights each token by its ratio, and drops it if that has strayed, whatever A's sign.

        -stop_gradient(r if 1 - clip_low < r < 1 + clip_high else 0) * A * logprob

    r is against the sampler, so `learner.importance` must stay off.

    Paper: arXiv:2607.07508.
    Follows: a summary of the paper; the stopped gradient is our own reading.
    """

    corrects_sampler = True
    clip_low: NonNegativeFloat = 0.3
    clip_high: NonNegativeFloat = 5.0

    def __call__(self, positions: Positions) -> tuple[Tensor, dict[str, Tensor]]:
        ratio = positions.ratio().detach()
        near = (ratio > 1 - self.clip_low) & (ratio < 1 + self.clip_high)
        return -ratio * near * positions.advantage * positions.logprob, {"clip_fraction": ~near}
