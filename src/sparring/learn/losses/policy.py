"""The policy losses: REINFORCE, and the clipped objectives."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat
from pydantic.dataclasses import dataclass
from torch import Tensor

from sparring.core.registry import STRICT
from sparring.credit import maths
from sparring.credit.importance import DPPO_BOUND, dppo_mask
from sparring.learn.losses.base import Loss, Positions
from sparring.tables.table import Floats, Ints


@dataclass(frozen=True, kw_only=True, config=STRICT)
class Reinforce(Loss):
    """REINFORCE: the plain policy-gradient loss, -A * logprob.

    Paper: Williams 1992.
    Follows: verl's code.
    """

    def __call__(self, positions: Positions) -> tuple[Tensor, dict[str, Tensor]]:
        return -positions.advantage * positions.logprob, {}


@dataclass(frozen=True, kw_only=True, config=STRICT)
class PPOClip(Loss):
    """PPO's clipped surrogate objective. On-policy, it differs from REINFORCE only from the second epoch on.

        max(-A * r, -A * clip(r, 1 - clip_low, 1 + clip_high)),  r = exp(logprob - old_logprob)

    Paper: arXiv:1707.06347.
    Follows: verl's code, but dual clip is off unless it is set.

    Attributes:
        clip_low, clip_high: How far the ratio may fall and rise.
        dual_clip: Where A is negative, also cap the ratio at this.
        ratio: One for each `token`; the geometric mean over a `turn` (StepPO) or an `episode` (GSPO); or the
            product over a turn, `turn-product` (our reading of Turn-PPO).
    """

    clip_low: NonNegativeFloat = 0.2
    clip_high: NonNegativeFloat = 0.2
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    ratio: Literal["token", "turn", "turn-product", "episode"] = "token"

    @property
    def shares_ratio(self) -> bool:
        return self.ratio != "token"

    def shared_log_ratio(self, gap: Floats, turn: Ints, sequence: Ints) -> Floats:
        if self.ratio == "turn-product":
            return maths.total(gap, turn)
        return maths.mean(gap, turn if self.ratio == "turn" else sequence)

    def __call__(self, positions: Positions) -> tuple[Tensor, dict[str, Tensor]]:
        ratio, advantage = positions.ratio(), positions.advantage
        unclipped = -advantage * ratio
        clipped = -advantage * ratio.clamp(1 - self.clip_low, 1 + self.clip_high)
        binds = clipped > unclipped
        terms = clipped.where(binds, unclipped)
        if self.dual_clip is not None:
            terms = terms.minimum(-advantage * self.dual_clip).where(advantage < 0, terms)
        return terms, {"clip_fraction": binds}


@dataclass(frozen=True, kw_only=True, config=STRICT)
class CISPO(Loss):
    """Clipped importance sampling: it clips the weight and not the update, so no token loses its gradient.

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


@dataclass(frozen=True, kw_only=True, config=STRICT)
class SAO(Loss):
    """Masked importance sampling for a stale sampler: a token whose ratio strays is dropped, whatever A's sign.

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


@dataclass(frozen=True, kw_only=True, config=STRICT)
class DPPO(Loss):
    """Divergence PPO, for a stale sampler: a token is dropped once its probability has moved far in A's direction.

        -A * r, or 0 where A > 0 and p - q > clip_high, or A < 0 and q - p > clip_low

    p is the token's probability now, q the sampler's, and r = p / q. So a rare token may grow many times over, where
    PPO's clip would stop it. `learner.importance` must stay off. The bounds mean little for a continuous action,
    whose p and q are densities.

    Paper: arXiv:2602.04879.
    Follows: verl's code for the binary total variation mask. As in prime-rl's, which has the same mask, r has no cap.

    Attributes:
        clip_low, clip_high: How far the probability may fall and rise.
    """

    corrects_sampler = True
    clip_low: NonNegativeFloat = DPPO_BOUND
    clip_high: NonNegativeFloat = DPPO_BOUND

    def __call__(self, positions: Positions) -> tuple[Tensor, dict[str, Tensor]]:
        moved = positions.logprob.exp() - positions.old_logprob.exp()
        masked = dppo_mask(moved, positions.advantage, self.clip_low, self.clip_high)
        return -positions.advantage * positions.ratio() * ~masked, {"clip_fraction": masked}
