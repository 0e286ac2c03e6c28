from typing import ClassVar

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from sparring.core.errors import SparringError
from sparring.credit.estimator import Fraction
from sparring.learn.algorithms.base import Metrics, configurable
from sparring.learn.algorithms.common.network_learner import OffPolicyLearner
from sparring.learn.transitions import Transitions
from sparring.policies.network.flow import FlowNetwork
from sparring.policies.network.layers import AgentMLP, MLPShape, TargetNetwork


class FlowLearner(OffPolicyLearner):
    """Base class of the offline learners whose policy makes an action from noise in one step. It has FQL's critics."""

    plays = False
    data_use: ClassVar = "needed"
    policy_class: ClassVar = FlowNetwork
    action_kinds: ClassVar = ("continuous",)

    @property
    def critic_shape(self) -> MLPShape:
        return super().critic_shape._replace(layer_norm=True)

    def build(self) -> None:
        if self.held_out:
            raise SparringError("A flow has no likelihood to judge held-out actions by. Set data.held_out=0.")
        self.critic = self.build_q_network()
        self.target = TargetNetwork(self.critic)

    def noise(self, batch: Transitions) -> Tensor:
        """Standard normal, in the shape of the actions."""
        return torch.randn(batch.action.shape, generator=self.rng)

    def value_loss(self, batch: Transitions) -> tuple[Tensor, Tensor]:
        """The critics' loss, and their values of the logged actions."""
        with torch.no_grad():
            following = self.policy.generate(batch.next_features, batch.seat, self.noise(batch)).clamp(-1, 1)
            y = batch.reward + batch.discount * self.target(batch.next_features, batch.seat, following).mean(0)
        q = self.critic(batch.features, batch.seat, batch.action)
        return (q - y).square().mean(), q

    def q_loss(self, batch: Transitions, action: Tensor, *, normalize: bool) -> Tensor:
        """What the critics add to the actor's loss for these actions. `normalize` divides by the mean size of Q."""
        q = self.critic(batch.features, batch.seat, action.clamp(-1, 1)).mean(0)
        return -q.mean() / (q.detach().abs().mean() if normalize else 1)


@configurable
class FQL(FlowLearner):
    """Flow Q-learning: improves on a log of continuous actions, and keeps apart the ways in which it plays.

        flow: (v(s, (1 - t) * e + t * a, t) - (a - e))^2,  critics: (Q - r - gamma * Q_target(s', mu(s', e')))^2,
        actor: imitation_coef * (mu(s, e) - where the flow takes e)^2 - Q(s, mu(s, e))

    e is standard normal, t is uniform, and Q is the mean of two critics with layer norm. The flow clones the log, and
    mu is a `flow-network`.

    Paper: arXiv:2502.02538.
    Follows: the authors' code.

    Attributes:
        imitation_coef: How closely the policy keeps to the log. It goes with the scale of the rewards.
        flow_steps: The Euler steps from noise to an action.
        normalize_q: Divide the actor's Q by its mean size, so that `imitation_coef` does not depend on that scale.
        target_rate: The share of the way to the critics that their targets go at each step.
    """

    imitation_coef: PositiveFloat = 10.0
    flow_steps: PositiveInt = 10
    normalize_q: bool = False
    target_rate: Fraction = 0.005

    def build(self) -> None:
        size = len(self.layout.box or ())
        self.flow = AgentMLP(self.layout.width + size + 1, size, self.policy.shape, self.rng, gain=0.01)
        super().build()
        self.optimizer, self.actor_optimizer = self.adam(self.critic, self.flow), self.adam(self.policy.module)

    def step(self, batch: Transitions) -> Metrics:
        return self.fit_log(batch) | self.fit_actor(batch)

    def fit_log(self, batch: Transitions) -> Metrics:
        (value_loss, q), flow_loss = self.value_loss(batch), self.flow_errors(batch).mean()
        self.minimize(self.optimizer, value_loss + flow_loss)
        self.target.soft_update(self.target_rate)
        return {"value": self.checked_mean(q), "value_loss": value_loss, "flow_loss": flow_loss}

    def flow_errors(self, batch: Transitions) -> Tensor:
        """[rows, size]: the squared errors of the flow's velocity, at a random time on the way to each action."""
        noise, time = self.noise(batch), torch.rand(len(batch), 1, generator=self.rng)
        return (self._velocity(batch, noise.lerp(batch.action, time), time) - (batch.action - noise)).square()

    def fit_actor(self, batch: Transitions) -> Metrics:
        noise = self.noise(batch)
        action = self.policy.generate(batch.features, batch.seat, noise)
        distance = (action - self.carried(batch, noise)).square().mean()
        loss = self.imitation_coef * distance + self.q_loss(batch, action, normalize=self.normalize_q)
        return {"loss": loss, "distance": distance, "grad_norm": self.minimize(self.actor_optimizer, loss)}

    @torch.no_grad()
    def carried(self, batch: Transitions, point: Tensor) -> Tensor:
        """Where the flow takes this noise."""
        for step in range(self.flow_steps):
            time = torch.full((len(batch), 1), step / self.flow_steps)
            point = point + self._velocity(batch, point, time) / self.flow_steps
        return point.clamp(-1, 1)

    def _velocity(self, batch: Transitions, point: Tensor, time: Tensor) -> Tensor:
        return self.flow(torch.cat([batch.features, point, time], -1), batch.seat)[0]
