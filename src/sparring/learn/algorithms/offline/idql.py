from typing import ClassVar, Literal, cast

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from sparring import SparringError
from sparring.learn import IQL, QNetwork, Transitions, configurable
from sparring.policies import ChoosingNetwork, Critics

_FLOW_STEPS = 5


@configurable
class IDQL(IQL):
    """Implicit diffusion Q-learning: the actor only clones the log, and IQL's critics choose among its actions.

        critics and V: those of `iql`,  actor: -log pi(a | s), or over a box (u((1 - t) * a + t * e, t) - (e - a))^2

    It trains a `choosing-network`, which takes the highest Q of 64. With `pick=expectile`, V is that policy's value.

    Paper: arXiv:2304.10573.
    Follows: the authors' code for the critics and the choice. Ours are the clones: a flow as in `fql` in place of their
    diffusion model, and a softmax over listed actions.

    Attributes:
        beta: Above 0, the better actions are imitated more, as in `iql`.
        squared_error: Always false, as the clone has no mean to fit.
        flow_steps: Over a box, the Euler steps from noise to an action.
    """

    policy_class: ClassVar = ChoosingNetwork

    beta: NonNegativeFloat = 0.0
    squared_error: Literal[False] = False
    flow_steps: PositiveInt = _FLOW_STEPS

    def build(self) -> None:
        if self.held_out:
            raise SparringError("A choosing-network has no likelihood of held-out actions. Set data.held_out=0.")
        if not self.layout.box and self.flow_steps != _FLOW_STEPS:
            raise SparringError("Listed actions are cloned without a flow. Leave out learner.flow_steps.")
        super().build()
        self.policy.direct, self.policy.euler_steps = False, self.flow_steps
        q = cast(QNetwork, self.target.copy)
        self.policy.critics = Critics(q, self.value, self.critic_shape, self.critics, self.quantile, self.expectile)

    def imitation_loss(self, batch: Transitions) -> Tensor:
        if not self.layout.box:
            return -self.policy.clone(*batch.inputs).log_prob(batch.action)
        v = torch.randn(batch.action.shape, generator=self.rng) - batch.action
        t = torch.rand(len(batch), 1, generator=self.rng)
        return (self.policy.velocity(batch.features, batch.seat, batch.action + t * v, t, t) - v).square().mean(-1)
