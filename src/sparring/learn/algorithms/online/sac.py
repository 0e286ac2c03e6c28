from collections.abc import Callable
from contextlib import AbstractContextManager
from math import log
from typing import Any, ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor, nn

from sparring.core.errors import SparringError
from sparring.credit.estimator import Fraction
from sparring.learn.algorithms.base import Metrics, configurable
from sparring.learn.algorithms.common.network_learner import OffPolicyLearner
from sparring.learn.transitions import Transitions
from sparring.policies.network.distributions import Categorical
from sparring.policies.network.layers import TargetNetwork


@configurable
class SAC(OffPolicyLearner):
    """Soft actor-critic (SAC), for listed or continuous actions, with a tuned temperature.

        y = r + gamma * (E Q_target(s', a') + alpha * H(s')),  critics: (Q - y)^2,  actor: -(E Q(s, a) + alpha * H(s))

    Over listed actions the means are exact sums. Any `data` is replayed along with the buffer. The last three settings
    are for going on from a trained policy.

    Paper: arXiv:1812.05905.
    Follows: our own reading of the paper, and of PORL (arXiv:2505.16856) for those three. The switches of SD-SAC follow
    its authors' code.

    Attributes:
        entropy_coef: alpha, the temperature, or where its tuning starts.
        target_entropy: What tuning aims at. By default minus the size of the box, or half the log of the number
            of legal actions.
        target_rate: The share of the way to the critics that their targets go at each step.
        q_aggregate: Whether the two critics' `min` or `mean` counts.
        value_clip: A critic gains nothing by moving further than this from its target.
        entropy_penalty: On the squared change of entropy since an action was made.
        warmup_epsilon: The share of the `warmup`'s actions that are random. The policy makes the rest.
        critic_warmup: After the `warmup`, the critics alone take the steps of so many updates.
        floor: In those steps, each listed action is raised to about this probability. An action's gradient is in
            proportion to its probability, so one that a log has ruled out may never come back.
    """

    data_use: ClassVar = "optional"
    extra: ClassVar = ("entropy",)

    warmup: NonNegativeInt = 100
    entropy_coef: PositiveFloat = 1.0
    tune_entropy_coef: bool = True
    target_entropy: float | None = None
    target_rate: Fraction = 0.005
    q_aggregate: Literal["min", "mean"] = "min"
    value_clip: PositiveFloat | None = None
    entropy_penalty: NonNegativeFloat = 0.0
    warmup_epsilon: Fraction = 1.0
    critic_warmup: NonNegativeInt = 0
    floor: Fraction = 0.0

    def build(self) -> None:
        if self.floor and not self.critic_warmup:
            raise SparringError("learner.floor is laid during learner.critic_warmup. Set both, or both to 0.")
        if self.entropy_penalty and self.layout.box:
            raise SparringError("learner.entropy_penalty is for listed actions, and these are continuous. Set it to 0.")
        self.critic, self.temperature = self.new_critic(), Temperature(self.entropy_coef)
        self.target, self.critic_optimizer = TargetNetwork(self.critic), self.adam(self.critic)
        self.actor_optimizer = self.adam(self.policy.module, self.temperature)

    def new_critic(self) -> nn.Module:
        """The ensemble of critics."""
        return self.build_q_network()

    def exploring(self) -> AbstractContextManager[None]:
        return self.policy.exploring(1.0, epsilon=self.warmup_epsilon if self.warming_up else 0.0)

    def before_first_step(self) -> None:
        start, optimizer = TargetNetwork(self.policy.module), self.adam(self.policy.module)
        for _ in range(self.critic_warmup * self.gradient_steps):
            batch = self.batch()
            self.fit_critics(batch)
            if self.floor and not self.layout.box:
                probs = Categorical(start(batch.features, batch.seat)[0], batch.legal).log_probs.exp()
                floored = probs.clamp(min=self.floor) * batch.legal
                self.minimize(optimizer, -(floored * self.policy.head(*batch.inputs).log_probs).sum(-1).mean())

    def step(self, batch: Transitions) -> Metrics:
        return self.fit_critics(batch) | self.fit_actor(batch, self.critic)

    def fit_critics(self, batch: Transitions) -> Metrics:
        """Make the targets y, and `regress` on them."""
        with torch.no_grad():
            value, entropy = self.expected(self.target, *batch.next_inputs)
            y = batch.reward + batch.discount * (value + self.temperature.alpha * entropy)
        return self.regress(y, batch.features, batch.seat, batch.action)

    def regress(self, y: Tensor, *taken: Tensor, weight: Tensor | float = 1.0) -> Metrics:
        """One step of the critics, called with `taken`, towards y. Each row's squared error counts `weight` times."""
        q = self.critic(*taken)
        loss = critic_loss(q, y, self.target(*taken) if self.value_clip else q, self.value_clip, weight).sum()
        self.minimize(self.critic_optimizer, loss)
        self.target.soft_update(self.target_rate)
        return {"value": self.checked_mean(q), "value_loss": loss}

    def fit_actor(self, batch: Transitions, critic: Any) -> Metrics:
        """One step of the policy and the temperature, against these critics."""
        alpha = self.temperature.alpha
        value, entropy = self.expected(critic, *batch.inputs)
        loss = total = actor_loss(value, entropy, alpha, batch.extra["entropy"], self.entropy_penalty)
        if self.tune_entropy_coef:
            total = loss + self.temperature.loss(entropy, self._target_entropy(batch.legal))
        return {"loss": loss, "entropy_coef": alpha, "grad_norm": self.minimize(self.actor_optimizer, total)}

    def aggregate(self, q: Tensor) -> Tensor:
        """[critics, ...] to [...]: the one value that targets and the policy go by."""
        return aggregated(q, self.q_aggregate)

    def expected(
        self,
        critic: Any,
        features: Tensor,
        seat: Tensor,
        legal: Tensor,
        *,
        of: Callable[[Tensor], Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The policy's mean Q and its entropy: exact, or from one draw. `of` takes the place of `aggregate`."""
        head, of = self.policy.head(features, seat, legal), of or self.aggregate
        if isinstance(head, Categorical):
            with torch.no_grad():
                q = of(critic(features, seat))
            return (head.log_probs.exp() * q).sum(-1), head.entropy()
        action, logprob = head.sample(torch.randn(head.mean.shape, generator=self.rng))
        return of(critic(features, seat, action)), -logprob

    def _target_entropy(self, legal: Tensor) -> Any:
        if self.target_entropy is not None:
            return self.target_entropy
        return -len(self.layout.box) if self.layout.box else legal.sum(-1).log() / 2


class Temperature(nn.Module):
    """The entropy coefficient alpha, which is tuned towards a target entropy."""

    def __init__(self, alpha: float) -> None:
        super().__init__()
        self.log_alpha = nn.Parameter(torch.tensor(log(alpha)))

    @property
    def alpha(self) -> float:
        return self.log_alpha.detach().exp().item()

    def loss(self, entropy: Tensor, target: Any) -> Tensor:
        return self.log_alpha * (entropy.detach() - target).mean()


def aggregated(q: Tensor, how: str) -> Tensor:
    return q.amin(0) if how == "min" else q.mean(0)


def critic_loss(q: Tensor, y: Tensor, target_q: Tensor, clip: float | None, weight: Tensor | float = 1.0) -> Tensor:
    """The squared error of each critic. Unlike PPO's, the clipping compares two means over the batch."""
    plain = (weight * (q - y).square()).mean(-1)
    if not clip:
        return plain
    return plain.maximum((weight * (target_q + (q - target_q).clamp(-clip, clip) - y).square()).mean(-1))


def actor_loss(value: Tensor, entropy: Tensor, alpha: float, old_entropy: Tensor, penalty: float) -> Tensor:
    """Minus the soft value, plus the entropy penalty. A logged row without an entropy has no penalty."""
    loss = -(value + alpha * entropy).mean()
    if penalty:
        loss = loss + penalty * (entropy - old_entropy.where(old_entropy.isfinite(), entropy.detach())).square().mean()
    return loss
