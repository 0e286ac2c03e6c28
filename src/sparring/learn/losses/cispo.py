from pydantic import NonNegativeFloat
from pydantic.dataclasses import dataclass
from torch import Tensor

from sparring.catalogue import STRICT
from sparring.learn.losses.loss import Loss, Positions


@dataclass(frozen=True, kw_only=True, config=STRICT)
class CISPO(Loss):
    """Clips the weight and not the update, so that no token loses its gradient.

        -stop_gradient(clip(r, 1 - clip_low, 1 + clip_high)) * A * logprob

    Paper: arXiv:2506.13585.
    Follows: verl's code, with TRL's defaults.
    """

    clip_low: NonNegativeFloat = 1.0
    clip_high: NonNegativeFloat = 4.0

    def __call__(self, positions: Positions) -> tuple[Tensor, dict[str, Tensor]]:
        ratio = positions.ratio().detach()
        weight = ratio.clamp(1 - self.clip_low, 1 + self.clip_high)
        return -weight * positions.advantage * positions.logprob, {"clip_fraction": weight != ratio}
