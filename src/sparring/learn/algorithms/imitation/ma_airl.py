import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from sparring.learn.algorithms.base import Metrics, configurable
from sparring.learn.algorithms.imitation.inverse import InverseRL, soft_value
from sparring.learn.transitions import Transitions
from sparring.policies.network.distributions import Categorical, gather_action
from sparring.policies.network.layers import TargetNetwork


@configurable
class MAAIRL(InverseRL):
    """Multi-agent adversarial inverse RL: each agent's reward is what tells demonstrations from its own play.

        f = g(s, a) + gamma * h(s') - h(s),  the logit of "demonstrated" = f - log policy(a | s)
        policy = softmax Q,  loss of Q: (Q(s, a) - f - gamma * logsumexp Q_target(s'))^2 / 2

    g is the reward.

    Paper: arXiv:1907.13220.
    Follows: the authors' code for the discriminator. Soft Q-learning in place of their actor-critic is our choice, and
    so is h = 0 after termination.

    Attributes:
        buffer: Keep it to about one update's rows. Against old play the discriminator diverges.
        discriminator_rate: Its share of the learning rate.
        discriminator_l2: Adds this times the sum of the squares of its weights.
        target_every: The target is copied after so many steps.
    """

    buffer: PositiveInt = 1200
    discriminator_rate: PositiveFloat = 0.1
    discriminator_l2: NonNegativeFloat = 5e-5
    target_every: PositiveInt = 20

    def build(self) -> None:
        super().build()
        self.potential = self.build_value_network()
        self.discriminator_optimizer = self.adam(self.reward, self.potential, l2=self.discriminator_l2)
        self.target = TargetNetwork(self.policy.module)

    def step(self, batch: Transitions) -> Metrics:
        head, f = self.policy.head(*batch.inputs), self.shaped_reward(batch)
        classification = discriminator_loss(f, head.log_prob(batch.action).detach(), self.batch_size)
        later = soft_value(Categorical(self.target(batch.next_features, batch.seat)[0], batch.next_legal))
        q = gather_action(head.logits, batch.action)
        loss = (q - f.detach() - batch.discount * later).square().mean() / 2
        self.minimize(self.discriminator_optimizer, classification, self.discriminator_rate)
        norm = self.minimize(self.optimizer, loss)
        if (self.steps_taken + 1) % self.target_every == 0:
            self.target.soft_update()
        return {
            "value": self.checked_mean(q),
            "value_loss": loss,
            "discriminator_loss": classification,
            "grad_norm": norm,
        }

    def shaped_reward(self, batch: Transitions) -> Tensor:
        now, after = self.potential(torch.stack([batch.features, batch.next_features]), batch.seat.expand(2, -1))[0]
        return self.reward(batch.features, batch.seat, batch.action)[0] + batch.discount * after[:, 0] - now[:, 0]


def discriminator_loss(f: Tensor, logprob: Tensor, experts: int) -> Tensor:
    """Binary cross-entropy. The first rows are the `experts`', and the rest are rollouts."""
    return binary_cross_entropy_with_logits(f - logprob, (torch.arange(len(f)) < experts).to(f.dtype))
