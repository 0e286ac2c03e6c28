from collections.abc import Callable
from functools import partial
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from sparring import SparringError
from sparring.learn import FlowLearner, Fraction, Metrics, Transitions, configurable
from sparring.policies import ChoosingNetwork, Critics

Velocity = Callable[[Tensor, Tensor, Tensor], Tensor]  # u(x, r, t)
_ANCHOR = 0.5


@configurable
class OFQL(FlowLearner):
    """One-step flow Q-learning: one network clones a log of continuous actions and improves on it, with no teacher.

        x = (1 - t) * a + t * e,  v = e - a,  y = v - (t - r) * du/dt,  mu(s, e) = e - u(e, 0, 1),
        actor: cloning term + q_coef * (max(|mu| - 1, 0) - Q(s, mu))

    u(x, r, t) is the mean velocity of a `choosing-network` between the times r <= t, and du/dt its derivative along
    the path from the action a to the normal noise e. The presets `meanflow-ql` and `bfq` have other cloning terms.

    Paper: arXiv:2508.13904.
    Follows: the authors' code for the cloning term. Ours are the mean of `fql`'s critics in place of their min and
    their random one, and MeanFlowQL's penalty outside the box. They play with `pick=softmax` and 50 candidates.

    Attributes:
        cloning: `mean-velocity` fits u to y. `direct` has the network give x - u, with r = 0. `bootstrap` takes no
            derivative: a jump must equal two shorter ones, and a very short one must follow v.
        power: Each row's squared error is divided by this power of itself, so that large ones count less. That keeps
            modes sharp, but narrows them where an action has few numbers. For the log's own spread, take 0 and
            uniform `times`.
        times: How they are drawn: `uniform`, or `logit-normal`, which is sigmoid(normal(-0.4, 1)).
        anchor: The share of the rows with r = t, or for `bootstrap` of the steps with very short jumps.
        q_coef: How far the policy may leave the log for a higher Q. 0 is cloning.
        normalize_q: Divide the actor's Q by its mean size, so that `q_coef` does not depend on the scale of rewards.
        target_rate: The share of the way to the critics that their targets go at each step.
    """

    policy_class: ClassVar = ChoosingNetwork  # type: ignore[assignment]

    cloning: Literal["mean-velocity", "direct", "bootstrap"] = "mean-velocity"
    power: Fraction = 1.0
    times: Literal["uniform", "logit-normal"] = "logit-normal"
    anchor: Annotated[float, Field(gt=0, le=1)] = _ANCHOR
    q_coef: NonNegativeFloat = 0.1
    normalize_q: bool = True
    target_rate: Fraction = 0.005

    def build(self) -> None:
        if self.cloning == "direct" and self.anchor != _ANCHOR:
            raise SparringError("With cloning=direct every jump ends at the action. Leave out learner.anchor.")
        if self.policy.pick == "expectile":
            raise SparringError("Only idql learns the V that pick=expectile needs. Set policy.pick=best or softmax.")
        super().build()
        self.optimizer, self.actor_optimizer = self.adam(self.critic), self.adam(self.policy.module)
        self.policy.direct, self.policy.euler_steps = self.cloning == "direct", 0
        self.policy.critics = Critics(self.critic, None, self.critic_shape)

    def step(self, batch: Transitions) -> Metrics:
        value_loss, q = self.value_loss(batch)
        self.minimize(self.optimizer, value_loss)
        self.target.soft_update(self.target_rate)
        cloning = self.cloning_loss(partial(self.policy.velocity, batch.features, batch.seat), batch)
        action = self.policy.generate(batch.features, batch.seat, self.noise(batch))
        outside = (action.abs() - 1).relu().mean()  # where the clipped action has no gradient
        loss = cloning + self.q_coef * (outside + self.q_loss(batch, action, normalize=self.normalize_q))
        metrics = {"value": self.checked_mean(q), "value_loss": value_loss, "cloning_loss": cloning, "loss": loss}
        return metrics | {"grad_norm": self.minimize(self.actor_optimizer, loss)}

    def cloning_loss(self, u: Velocity, batch: Transitions) -> Tensor:
        v, draws = self.noise(batch) - batch.action, torch.rand(3, len(batch), 1, generator=self.rng)
        if self.cloning == "direct":
            t = self._times(draws[0])
            x = batch.action + t * v
            velocity, y = mean_velocity_and_target(u, x, 0 * t, t, v)
            return self._error(x - velocity - (x - y).clamp(-5, 5), floor=1e-4)
        if self.cloning == "mean-velocity":
            r, t = self._times(draws[1:]).sort(0).values
            velocity, y = mean_velocity_and_target(u, batch.action + t * v, t.where(draws[0] < self.anchor, r), t, v)
            return self._error(velocity - y)
        if draws[2, 0] < self.anchor:
            t, gap = self._times(draws[0]), 1e-3 * draws[1]
            return self._error(u(batch.action + t * v, (t - gap).relu(), t) - v)
        r, k, t = self._times(torch.rand(3, len(batch), 1, generator=self.rng)).sort(0).values
        x = batch.action + t * v
        with torch.no_grad():
            landing = jump(u, jump(u, x, k, t), r, k)
        return self._error(jump(u, x, r, t) - landing)

    def _times(self, uniforms: Tensor) -> Tensor:
        return uniforms if self.times == "uniform" else (torch.special.ndtri(uniforms) - 0.4).sigmoid()

    def _error(self, difference: Tensor, floor: float = 1e-3) -> Tensor:
        error = difference.square().mean(-1)
        return (error / (error.detach() + floor) ** self.power).mean()


def mean_velocity_and_target(u: Velocity, x: Tensor, r: Tensor, t: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """u, and what it must equal in the mean if x moves at the velocity v."""
    velocity, change = torch.func.jvp(u, (x, r, t), (v, torch.zeros_like(r), torch.ones_like(t)))[:2]
    return velocity, (v - (t - r) * change).detach()


def jump(u: Velocity, x: Tensor, r: Tensor, t: Tensor) -> Tensor:
    """Where the flow takes x from the time t back to r."""
    return x - (t - r) * u(x, r, t)
