from math import ceil, inf
from typing import Annotated, ClassVar, Literal, cast

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from sparring import SparringError, Steps
from sparring.learn import FQL, Metrics, TargetNetwork, Transitions, configurable, expectile_loss
from sparring.policies import Critics


@configurable
class SafeFQL(FQL):
    """Safe flow Q-learning: `fql` that seeks reward only among the actions after which the log can stay safe.

        Q and V: as in `iql`,  Q_c: (1 - gamma) * h + gamma * max(h, V_c(s')),  V_c: a low expectile of max Q_c_target,
        actor: imitation_coef * the distance from the flow + (-min Q where max Q_c < 0, else 1e5 * max Q_c)

    h is the data's column `margin`, which is positive where a row is unsafe. So Q_c is the worst margin ahead. The
    policy logs V_c as `safety_value`, and `sparring.learn.safety_offset` calibrates that.

    Paper: arXiv:2603.15136.
    Follows: the authors' code, whose settings give the distance no weight. Ours are `clone_safe`, the clipping of the
    gradient, and the calibration.

    Attributes:
        expectile: That of V. V_c has 1 less this.
        clone_safe: The flow clones only the actions with Q_c <= max(0, V_c). Otherwise its unsafe modes pull the actor
            to the edge of what is safe, where the log may have nothing.
        max_grad_norm: Unclipped, the gradient of one unsafe action stalls Adam for thousands of steps.
        n_step: Always 1, as a longer transition would skip margins.
    """

    extra: ClassVar = ("margin",)

    expectile: Annotated[float, Field(gt=0, lt=1)] = 0.9
    clone_safe: bool = True
    normalize_q: bool = True
    max_grad_norm: NonNegativeFloat = 1.0
    n_step: Literal[1] = 1

    def build(self) -> None:
        if not cast(Transitions, self.logged).extra["margin"].isfinite().all():
            raise SparringError("safe-fql needs a finite margin in every row. Add --column margin=NAME.")
        super().build()
        self.safety, self.safety_value = self.build_q_network(), self.build_value_network()
        self.safety_target, self.value = TargetNetwork(self.safety), self.build_value_network()
        self.optimizer = self.adam(self.critic, self.flow, self.value, self.safety, self.safety_value)
        self.policy.critics = Critics(self.safety, self.safety_value, self.critic_shape)

    def step(self, batch: Transitions) -> Metrics:
        metrics = super().step(batch)
        self.safety_target.soft_update(self.target_rate)
        return metrics

    def value_loss(self, batch: Transitions) -> tuple[Tensor, Tensor]:
        state, h = (batch.features, batch.seat), batch.extra["margin"]
        taken = *state, batch.action
        with torch.no_grad():
            y = batch.reward + batch.discount * self.value(batch.next_features, batch.seat)[0, :, 0]
            y_c = h.lerp(h.maximum(self.safety_value(batch.next_features, batch.seat)[0, :, 0]), batch.discount)
        q, q_c = self.critic(*taken), self.safety(*taken)
        self.checked_mean(q_c)
        gain = self.target(*taken).amin(0) - self.value(*state)[0, :, 0]
        risk = self.safety_target(*taken).amax(0) - self.safety_value(*state)[0, :, 0]
        loss = expectile_loss(gain, self.expectile) + expectile_loss(risk, 1 - self.expectile)
        return loss + (q - y).square().mean() + (q_c - y_c).square().mean(), q

    def flow_errors(self, batch: Transitions) -> Tensor:
        if not self.clone_safe:
            return super().flow_errors(batch)
        with torch.no_grad():
            bar = self.safety_value(batch.features, batch.seat)[0, :, 0].relu()
            kept = self.safety(batch.features, batch.seat, batch.action).amax(0) <= bar
        return kept[:, None] * super().flow_errors(batch)

    def q_loss(self, batch: Transitions, action: Tensor, *, normalize: bool) -> Tensor:
        taken = batch.features, batch.seat, action.clamp(-1, 1)
        q, q_c = self.critic(*taken).amin(0), self.safety(*taken).amax(0)
        return torch.where(q_c < 0, -q, 1e5 * q_c).mean() / (q.detach().abs().mean() if normalize else 1)


def safety_offset(steps: Steps, delta: float = 0.05) -> float:
    """Conformal calibration of a `safe-fql` policy: a start counts as safe if its `safety_value` plus this is below 0.

    With probability 1 - `delta`, no margin of a new episode exceeds that sum. It is infinite for too few episodes.

    Args:
        steps: Episodes that the policy has played from independent starts, with the column `margin`.
        delta: The chance of a miss, over the draw of these episodes and the new one.
    """
    if not 0 < delta < 1:
        raise SparringError(f"delta must lie between 0 and 1, and is {delta}.")
    for name in ("margin", "safety_value"):
        if name not in steps or not np.isfinite(steps[name].astype(float)).all():
            raise SparringError(f"Calibration needs a policy's play after safe-fql, with a finite {name} in every row.")
    order = np.argsort(steps.turns(), kind="stable")
    _, first, episode = np.unique(steps.trajectories()[order], return_index=True, return_inverse=True)
    worst = np.full(len(first), -inf)
    np.maximum.at(worst, episode, steps["margin"][order])
    scores = [*np.sort(worst - steps["safety_value"][order][first]), inf]
    return float(scores[ceil(round(len(scores) * (1 - delta), 9)) - 1])
