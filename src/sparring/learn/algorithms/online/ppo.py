from collections.abc import Iterable

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from sparring.credit.estimator import Fraction
from sparring.credit.turn.gae import generalised
from sparring.learn.algorithms.base import Metrics, configurable
from sparring.learn.algorithms.common.network_learner import NetworkLearner
from sparring.learn.algorithms.online.ppo_loss import PPOLoss, Samples
from sparring.learn.optim import clip_gradients
from sparring.learn.schedule import Schedule
from sparring.learn.transitions import Trajectories
from sparring.policies.network.backprop import Backprop, can_backprop
from sparring.policies.network.layers import AgentMLP
from sparring.policies.network.policy import Network
from sparring.tables import Steps


@configurable
class PPO(NetworkLearner):
    """Proximal policy optimisation (PPO) for a network, with a critic and GAE.

        max(-A * r, -A * clip(r, 1 - clip, 1 + clip)) + value_coef * (V - target)^2 / 2 - entropy_coef * entropy

    Advantages are standardised over the whole batch.

    Paper: arXiv:1707.06347.
    Follows: our own reading of the paper.

    Attributes:
        epochs: Passes over each batch.
        batch_size: Decisions in one minibatch. 0: all.
        lam: GAE's.
        central: The critic reads the global features, or else all agents' features, and every agent is trained on
            the team's mean reward. That is MAPPO.
        normalize_values: The critic predicts returns on the scale of their running mean and std.
        value_clip: On that scale, a value gains nothing by moving further within one update.
    """

    epochs: PositiveInt = 10
    batch_size: NonNegativeInt = 64
    lam: Fraction = 0.95
    clip: Schedule = 0.2  # type: ignore[assignment]
    entropy_coef: Schedule = 0.0  # type: ignore[assignment]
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
        self.critic, self.scale = AgentMLP(width, 1, self.critic_shape, self.rng), _RunningScale()
        self.optimizer = self.adam(self.policy.module, self.critic, eps=1e-5)

    def learn(self, steps: Steps) -> Metrics:
        batch = self._batch(self.trajectories(steps))
        loss = PPOLoss(self.current(self.clip), self.current(self.entropy_coef), self.value_coef, self.value_clip)
        minibatches = (minibatch for _ in range(self.epochs) for minibatch in self._minibatches(batch))
        return self._steps_by_hand(loss, minibatches) if self._is_plain() else self._steps(loss, minibatches)

    def _is_plain(self) -> bool:
        """Whether the gradient has its closed form: nothing of the policy or the critic is a subclass's own."""
        cls, networks = type(self.policy), (self.policy.module, self.critic)
        usual_head = cls.head is Network.head and cls.distribution is Network.distribution
        return usual_head and not self.layout.box and all(map(can_backprop, networks))

    def _steps(self, loss: PPOLoss, minibatches: Iterable[Samples]) -> Metrics:
        for batch in minibatches:
            metrics = loss(batch, self.policy.head(*batch.inputs), self.critic(batch.state, batch.seat).view(-1))
            norm = self.minimize(self.optimizer, metrics["loss"])
        return metrics | {"grad_norm": norm}

    @torch.no_grad()
    def _steps_by_hand(self, loss: PPOLoss, minibatches: Iterable[Samples]) -> Metrics:
        """The same steps without autograd, which is faster."""
        actor, critic, rate = Backprop(self.policy.module), Backprop(self.critic), self.current_rate()
        for batch in minibatches:
            head, value = loss.backward_by_hand(batch, actor, critic)
            norm = clip_gradients([actor.gradient, critic.gradient], self.max_grad_norm)
            self.optimizer.apply([*actor.weights, *critic.weights], rate)
        return loss(batch, head, value) | {"grad_norm": norm}

    def _minibatches(self, batch: Samples) -> Iterable[Samples]:
        count = len(batch.action)
        if not 0 < self.batch_size < count:
            return [batch]
        order = torch.randperm(count, generator=self.rng)
        return map(Samples._make, zip(*(column[order].split(self.batch_size) for column in batch), strict=True))

    @torch.no_grad()
    def _batch(self, trajectories: Trajectories) -> Samples:
        rows = trajectories.rows
        state, after, reward = (
            self._central(trajectories) if self.central else (rows.features, rows.next_features, rows.reward)
        )
        old_value, old_next_value = (self.critic(x, rows.seat).view(-1) for x in (state, after))
        value, next_value = (self.scale.restore(x).numpy() for x in (old_value, old_next_value))
        end = np.where(rows.discount.numpy() > 0, next_value, 0.0)
        gae = generalised(trajectories.chain, reward.numpy(), value, self.gamma, self.lam, end)
        advantage, target = (torch.tensor(x, dtype=torch.float32) for x in (gae, gae + value))
        if self.normalize_values:
            self.scale.update(target)
        advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
        logprob = self.policy.head(*rows.inputs).log_prob(rows.action)
        return Samples(*rows.inputs, rows.action, logprob, advantage, state, old_value, self.scale(target))

    def _central(self, trajectories: Trajectories) -> tuple[Tensor, Tensor, Tensor]:
        """For each row, the state now and next, and the team's reward."""
        rows, joint = trajectories.rows, torch.from_numpy(trajectories.joint_steps)
        team, step = rows.take(joint), joint.flatten().argsort() // joint.shape[1]
        state, after = team.states()
        return state[step], after[step], team.reward.mean(1)[step]


class _RunningScale(nn.Module):
    """The running mean and std of all value targets. Called, it gives z-scores."""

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
