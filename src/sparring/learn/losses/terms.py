"""The terms beside the policy loss: entropy bonus, KL penalty, self-imitation, and a critic's value loss."""

from collections.abc import Callable
from typing import Literal

from pydantic.dataclasses import dataclass
from torch import Tensor

from sparring.core.registry import STRICT
from sparring.learn.losses.base import Positions, Term

KLKind = Literal["k1", "k2", "k3", "k3+"]


def _k2(gap: Tensor) -> Tensor:
    return gap**2 / 2


def _k3(gap: Tensor) -> Tensor:
    gap = gap.clamp(-20, 20)
    return ((-gap).exp() + gap - 1).clamp(max=10)


# As a loss, k1 has no gradient on average, k2 and k3+ have that of KL(policy || reference), and k3 that of
# KL(reference || policy). The means of k1, k3 and k3+ are KL(policy || reference).
KL: dict[KLKind, Callable[[Tensor], Tensor]] = {  # each takes logprob - ref_logprob
    "k1": lambda gap: gap,
    "k2": _k2,
    "k3": _k3,
    "k3+": lambda gap: _k3(gap).detach() + (_k2(gap) - _k2(gap).detach()),
}


class EntropyBonus(Term):
    """Minus the entropy at each position."""

    needs = ("entropy",)

    def __call__(self, positions: Positions) -> tuple[Tensor, dict[str, Tensor]]:
        assert positions.entropy is not None
        return -positions.entropy, {}


@dataclass(frozen=True, kw_only=True, config=STRICT)
class KLPenalty(Term):
    """The KL divergence from the reference policy, estimated at the sampled tokens. Follows verl's code."""

    needs = ("ref_logprob",)
    estimator: KLKind = "k3"

    def __call__(self, positions: Positions) -> tuple[Tensor, dict[str, Tensor]]:
        assert positions.ref_logprob is not None
        kl = KL[self.estimator](positions.logprob - positions.ref_logprob)
        return kl, {"kl": kl}


class SelfImitation(Term):
    """The SFT loss on the policy's own successes. `imitation_share` makes it a mean over those positions alone."""

    needs = ("imitation_share",)

    def __call__(self, positions: Positions) -> tuple[Tensor, dict[str, Tensor]]:
        return -positions.columns["imitation_share"] * positions.logprob, {}


def value_loss(value: Tensor, old_value: Tensor, target: Tensor, clip: float) -> Tensor:
    """Half the squared error at each position, with no gain from moving further than `clip`. Follows verl's code."""
    clipped = value.clamp(old_value - clip, old_value + clip)
    return (value - target).square().maximum((clipped - target).square()) / 2
