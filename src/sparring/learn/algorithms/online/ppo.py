from collections.abc import Iterable, Sequence

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from sparring.credit.turn.gae import generalised
from sparring.learn.algorithms.base import Metrics, configurable
from sparring.learn.algorithms.common.network_learner import Fraction, NetworkLearner
from sparring.learn.losses.base import Positions
from sparring.learn.losses.policy import PPOClip
from sparring.learn.losses.terms import value_loss
from sparring.learn.schedule import Scheduled
from sparring.learn.transitions import Trajectories
from sparring.policies.network.layers import Seated
from sparring.tables import Steps


@configurable
class PPO(NetworkLearner):
    """Proximal policy optimisation for a network, with a critic and GAE.

        max(-A * r, -A * clip(r, 1 - clip, 1 + clip)) + value_coef * (V - target)^2 / 2 - entropy_coef * entropy

    Advantages are standardised over the whole batch.

    Paper: arXiv:1707.06347.
    Follows: our own reading of the paper.

    Attributes:
        epochs: Passes over each batch.
        batch_size: Decisions in one optimiser step. 0: all.
        lam: GAE's.
        central: The critic reads the global features, or else all agents' features, and every agent is trained on
            the team's mean reward. That is MAPPO.
        normalize_values: The critic predicts returns on the scale of their running mean and std.
        value_clip: On that scale, a value gains nothing by moving further within one update.
    """

    epochs: PositiveInt = 10
    batch_size: NonNegativeInt = 64
    lam: Fraction = 0.95
    clip: Scheduled = 0.2  # type: ignore[assignment]
    entropy_coef: Scheduled = 0.0  # type: ignore[assignment]
    value_coef: NonNegativeFloat = 1.0
    max_grad_norm: NonNegativeFloat = 0.5
    central: bool = False
    normalize_values: bool = False
    value_clip: PositiveFloat | None = None

    def build(self) -> None:
        layout = self.layout
        if self.central:
            self.require_team()
        width = layout.state_width if self.central else layout.width
        self.critic, self.scale = Seated(width, 1, self.critic_shape, self.rng), _RunningScale()
        self.optimizer = self.adam(self.policy.module, self.critic, eps=1e-5)

    def learn(self, steps: Steps) -> Metrics:
        batch, clip = self._batch(self.trajectories(steps)), self.current(self.clip)
        clipping = PPOClip(clip_low=clip, clip_high=clip)
        for _ in range(self.epochs):
            for part in self._minibatches(batch):
                metrics = self._step(clipping, self.current(self.entropy_coef), *part)
        return metrics | {"clip_fraction": metrics["clip_fraction"].float().mean()}

    def _minibatches(self, batch: list[Tensor]) -> Iterable[Sequence[Tensor]]:
        if not 0 < self.batch_size < len(batch[0]):
            return [batch]
        order = torch.randperm(len(batch[0]), generator=self.rng)
        return zip(*(column[order].split(self.batch_size) for column in batch), strict=True)

    def _step(self, clipping: PPOClip, entropy_coef: float, *columns: Tensor) -> Metrics:
        features, seat, legal, action, old_logprob, advantage, state, old_value, target = columns
        head, value = self.policy.head(features, seat, legal), self.critic(state, seat).view(-1)
        terms, metrics = clipping(Positions(head.log_prob(action), old_logprob, advantage, None))
        if self.value_clip:
            error = value_loss(value, old_value, target, self.value_clip).mean()
        else:
            error = nn.functional.mse_loss(value, target) / 2
        loss = terms.mean().add(error, alpha=self.value_coef)
        if entropy_coef:
            loss = loss - entropy_coef * head.entropy().mean()
        return {**metrics, "loss": loss, "value_loss": error, "grad_norm": self.minimize(self.optimizer, loss)}

    @torch.no_grad()
    def _batch(self, trajectories: Trajectories) -> list[Tensor]:
        rows = trajectories.rows
        state, after, reward = (
            self._central(trajectories) if self.central else (rows.features, rows.next_features, rows.reward)
        )
        old_value, after_it = (self.critic(x, rows.seat).view(-1) for x in (state, after))
        value, next_value = (self.scale.restore(x).numpy() for x in (old_value, after_it))
        end = np.where(rows.discount.numpy() > 0, next_value, 0.0)
        gae = generalised(trajectories.chain, reward.numpy(), value, self.gamma, self.lam, end)
        advantage, target = (torch.tensor(x, dtype=torch.float32) for x in (gae, gae + value))
        if self.normalize_values:
            self.scale.update(target)
        advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
        logprob = self.policy.head(*rows.now).log_prob(rows.action)
        return [*rows.now, rows.action, logprob, advantage, state, old_value, self.scale(target)]

    def _central(self, trajectories: Trajectories) -> tuple[Tensor, Tensor, Tensor]:
        """For each row, the state now and next, and the team's reward."""
        rows, ticks = trajectories.rows, torch.from_numpy(trajectories.ticks)
        team, step = rows.take(ticks), ticks.flatten().argsort() // ticks.shape[1]
        state, after = team.states()
        return state[step], after[step], team.reward.mean(1)[step]


class _RunningScale(nn.Module):
    """The mean and std of all targets so far. Called, it standardises."""

    sums: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("sums", torch.zeros(3, dtype=torch.float64))

    def update(self, values: Tensor) -> None:
        self.sums += torch.stack([values.double().pow(power).sum() for power in range(3)])

    def forward(self, values: Tensor) -> Tensor:
        mean, std = self._moments()
        return (values - mean) / std

    def restore(self, values: Tensor) -> Tensor:
        mean, std = self._moments()
        return values * std + mean

    def _moments(self) -> tuple[float, float]:
        count, total, squares = self.sums.tolist()
        return (total / count, max(squares / count - (total / count) ** 2, 1e-4) ** 0.5) if count else (0.0, 1.0)
