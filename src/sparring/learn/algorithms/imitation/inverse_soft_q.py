from typing import ClassVar

from pydantic import NonNegativeFloat
from torch import Tensor

from sparring.learn.algorithms.base import configurable
from sparring.learn.algorithms.common.soft_q import SoftQ, TokenPath, mean_over


@configurable
class InverseSoftQ(SoftQ):
    """Imitation for a language model: cloning, with a penalty on the rewards that its logits imply.

        r_t = v_t + logprob_t - gamma * v_(t+1),  loss = mean of (-logprob_t + penalty_coef * r_t^2)

    v is the logsumexp of the logits, and 0 after termination. A truncated episode goes on with the v of its next state,
    and has no penalty there if that is not known. The data's own rewards are not read.

    Paper: arXiv:2409.01369.
    Follows: our own reading of the abstract, from which the loss is reconstructed.

    Attributes:
        penalty_coef: The weight of the penalty. 0 is cloning.
    """

    left_out: ClassVar = "invalid"

    penalty_coef: NonNegativeFloat = 0.1

    def loss(self, path: TokenPath, logprob: Tensor, value: Tensor) -> dict[str, Tensor]:
        rewards = implied_rewards(path, logprob, value)
        cross_entropy, penalty = (mean_over(x, path.trained) for x in (-logprob, rewards.square()))
        metrics = {"cross_entropy": cross_entropy, "implied_reward": mean_over(rewards, path.known)}
        return {"loss": cross_entropy + self.penalty_coef * penalty, **metrics, "value": mean_over(value, path.trained)}


def implied_rewards(path: TokenPath, logprob: Tensor, value: Tensor) -> Tensor:
    return path.known * (value + logprob - path.following(value))
