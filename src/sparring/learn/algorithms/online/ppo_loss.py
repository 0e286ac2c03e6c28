"""The loss of PPO for a network, and its gradient in closed form."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparring.learn.losses.base import Positions
from sparring.learn.losses.policy import PPOClip
from sparring.learn.losses.terms import value_loss
from sparring.policies.network.backprop import Backprop
from sparring.policies.network.distributions import ActionDistribution, Categorical


class Samples(NamedTuple):
    """A batch of decisions, with what stays fixed through an update's epochs."""

    features: Tensor
    seat: Tensor
    legal: Tensor
    action: Tensor
    old_logprob: Tensor
    advantage: Tensor
    state: Tensor  # the critic's input
    old_value: Tensor
    value_target: Tensor

    @property
    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.features, self.seat, self.legal


class PPOLoss(NamedTuple):
    """The loss under one update's settings, which are those of `PPO`."""

    clip: float
    entropy_coef: float
    value_coef: float
    value_clip: float | None

    def __call__(self, batch: Samples, head: ActionDistribution, value: Tensor) -> dict[str, Tensor]:
        """The `loss`, and other metrics."""
        clipping = PPOClip(clip_low=self.clip, clip_high=self.clip)
        terms, metrics = clipping(Positions(head.log_prob(batch.action), batch.old_logprob, batch.advantage, None))
        if self.value_clip:
            error = value_loss(value, batch.old_value, batch.value_target, self.value_clip).mean()
        else:
            error = torch.nn.functional.mse_loss(value, batch.value_target) / 2
        loss = terms.mean().add(error, alpha=self.value_coef)
        if self.entropy_coef:
            loss = loss - self.entropy_coef * head.entropy().mean()
        return {"clip_fraction": metrics["clip_fraction"].float().mean(), "loss": loss, "value_loss": error}

    def backward_by_hand(self, batch: Samples, actor: Backprop, critic: Backprop) -> tuple[Categorical, Tensor]:
        """Set the gradients that autograd would, for listed actions. Returns the head and the values."""
        head = Categorical(actor.forward(batch.features, batch.seat), batch.legal)
        actor.backward(torch.from_numpy(self._by_logits(batch, head.log_probs.numpy())))
        value = critic.forward(batch.state, batch.seat).view(-1)
        critic.backward(torch.from_numpy(self._by_value(batch, value.numpy())[:, None]))
        return head, value

    # These two are in NumPy, whose calls are far cheaper on so few numbers.

    def _by_logits(self, batch: Samples, log_probs: np.ndarray) -> np.ndarray:
        count, advantage = len(log_probs), batch.advantage.numpy()
        taken = np.arange(count), batch.action.numpy()
        log_ratio = log_probs[taken] - batch.old_logprob.numpy()
        ratio, probs = np.exp(np.minimum(log_ratio, 20)), np.exp(log_probs)
        binds = np.where(advantage > 0, ratio > 1 + self.clip, ratio < 1 - self.clip) | (log_ratio > 20)
        weight = advantage * ratio * ~binds / count
        gradient = probs * weight[:, None]
        gradient[taken] -= weight
        if self.entropy_coef:
            gradient += self.entropy_coef / count * probs * (log_probs - (probs * log_probs).sum(1, keepdims=True))
        return gradient

    def _by_value(self, batch: Samples, value: np.ndarray) -> np.ndarray:
        target = batch.value_target.numpy()
        error = value - target
        if self.value_clip:
            old = batch.old_value.numpy()
            error *= abs(error) >= abs(value.clip(old - self.value_clip, old + self.value_clip) - target)
        return error * (self.value_coef / len(value))
