from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import PositiveFloat
from torch import Tensor

from sparring.core.errors import SparringError
from sparring.learn.algorithms.base import configurable
from sparring.learn.algorithms.common.soft_q import SoftQ, TokenPath, mean_over
from sparring.tables import Steps
from sparring.tables.table import Ints


@configurable
class ShiQ(SoftQ):
    """Shifted Q-learning: a language model learns from a log with rewards, whoever played it, with no critic.

        e_t = sum over k >= t of gamma^(k - t) * (r_k - kl_coef * (logprob_k - ref_logprob_k))
              - kl_coef * (v_t - ref_v_t)
        loss = mean of e_t^2

    v is the logsumexp of the logits, and the reference is the policy that training started from. After truncation the
    sum goes on with kl_coef * (v - ref_v) of the next state. Without chance, the minimum is the reference tilted by
    exp(return / kl_coef).

    Paper: arXiv:2505.11081.
    Follows: our own reading of the abstract, from which the formula is derived.

    Attributes:
        kl_coef: The weight of the KL divergence from the reference.
    """

    needs_rewards: ClassVar = True
    left_out: ClassVar = "blank"  # an invalid reply is an action like any other, and its reward tells against it

    kl_coef: PositiveFloat = 0.1

    def read(self, steps: Steps) -> int:
        self._reference: dict[str, Tensor] = {}
        count = super().read(steps)
        if not self.path.known.any():
            raise SparringError("No row of the data says what came next. Record its episodes with `sparring play`.")
        return count

    def backward(self, examples: Ints) -> dict[str, float]:
        if not self._reference:  # the first step. Its scores are all that is ever needed of the starting weights
            self._reference = {"scores": self.all_scores().float()}
        return super().backward(examples)

    def loss(self, path: TokenPath, logprob: Tensor, value: Tensor) -> dict[str, Tensor]:
        ref_logprob, ref_value = self._reference["scores"][:, path.place]
        value = self.kl_coef * (value - ref_value)
        errors = residuals(path, self.kl_coef * (logprob - ref_logprob), value)
        return {"loss": mean_over(errors.square(), path.known), "value": mean_over(value, path.trained)}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"reference": self._reference}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._reference = state["reference"]


def residuals(path: TokenPath, advantage: Tensor, value: Tensor) -> Tensor:
    """Discounted sums of the one-step errors, in which the values between cancel. Each round doubles their reach."""
    errors, factor, reach = path.known * (path.reward - advantage + path.following(value) - value), path.discount, 1
    while factor.any():
        errors, factor, reach = errors + factor * errors.roll(-reach), factor * factor.roll(-reach), 2 * reach
    return errors
