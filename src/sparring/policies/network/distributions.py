"""The action distributions that a network's outputs stand for. Inside a network, a box is always -1 to 1."""

from math import log, pi
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import softplus

ILLEGAL = -1e9  # as good as -inf in a softmax, while 0 times it is still 0
_EDGE = 0.999  # no finite number is squashed to the very edge of the box


class Categorical:
    """A categorical distribution: the softmax of the logits over the legal actions."""

    def __init__(self, logits: Tensor, legal: Tensor) -> None:
        self.logits = logits if legal.numpy().all() else logits.masked_fill(~legal, ILLEGAL)
        self.log_probs = self.logits.log_softmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        """Of each row's action, which is an index."""
        return gather_action(self.log_probs, action)

    def entropy(self) -> Tensor:
        """Of each row, in nats."""
        return -(self.log_probs.exp() * self.log_probs).sum(-1)

    def probs(self, temperature: float) -> Tensor:
        if temperature:
            return (self.logits.double() / temperature).softmax(-1)
        return torch.nn.functional.one_hot(self.logits.argmax(-1), self.logits.shape[-1]).double()

    def inverse_cdf(self, quantiles: Tensor, temperature: float) -> Tensor:
        """The actions for these uniform draws."""
        return torch.from_numpy(pick(self.probs(temperature).numpy(force=True), quantiles.numpy()))


class SquashedGaussian:
    """A tanh-squashed Gaussian, whose mean and log std are the two halves of the outputs."""

    def __init__(self, outputs: Tensor) -> None:
        self.mean, log_std = outputs.chunk(2, -1)
        self.log_std = log_std.clamp(-20, 2)

    def sample(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Actions for standard normal noise, and their log-densities. Gradients flow through both."""
        raw = self.mean + self.log_std.exp() * noise
        return raw.tanh(), self._log_density(raw, noise)

    def log_prob(self, action: Tensor) -> Tensor:
        raw = action.clamp(-_EDGE, _EDGE).atanh()
        return self._log_density(raw, (raw - self.mean) / self.log_std.exp())

    def entropy(self) -> Tensor:
        """Before the squashing, after which it has no closed form."""
        return (self.log_std + (1 + log(2 * pi)) / 2).sum(-1)

    def inverse_cdf(self, quantiles: Tensor, temperature: float) -> Tensor:
        return (self.mean + temperature * self.log_std.exp() * torch.special.ndtri(quantiles).float()).tanh()

    def _log_density(self, raw: Tensor, noise: Tensor) -> Tensor:
        stretch = 2 * (log(2) - raw - softplus(-2 * raw))  # log(1 - tanh(raw)^2), without overflow
        return (-noise.square() / 2 - self.log_std - log(2 * pi) / 2 - stretch).sum(-1)


ActionDistribution = Categorical | SquashedGaussian


def pick(weights: NDArray[Any], quantiles: NDArray[Any]) -> NDArray[Any]:
    """From [..., actions] and [..., 1] uniform draws, actions that are drawn in proportion to their weights."""
    totals = weights.cumsum(-1, dtype=float)
    return (totals < quantiles * totals[..., -1:]).sum(-1)


def gather_action(values: Tensor, action: Tensor) -> Tensor:
    """[..., actions] to [...]: each row's entry for its action. `values` may have one more leading axis."""
    return values.gather(-1, action.unsqueeze(-1).expand(*values.shape[:-1], 1)).squeeze(-1)
