"""The base class of the inverse RL learners for networks."""

from typing import Any, ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from sparring.core.errors import SparringError
from sparring.games.logged import LoggedGame
from sparring.learn.algorithms.base import LearnerContext, configurable
from sparring.learn.algorithms.common.network_learner import OffPolicyLearner
from sparring.learn.algorithms.imitation.recovered import Recovered, reward_table
from sparring.learn.schedule import Schedule
from sparring.learn.transitions import Transitions
from sparring.policies.network.distributions import Categorical

_IDENTIFIED = "Identified: how each agent ranks its actions, all that follows included, in the situations shown."
_SHAPING = (
    "Not identified: the values themselves. Adding gamma * F(next situation) - F(situation) to a reward, for any F, "
    "gives the same play. So an action can get the credit for a reward that comes later, and neither the level of "
    "these numbers nor a difference between them need be the true one."
)
_SCALE = "Not identified: the scale. A larger reward and a more rational agent look alike, and training shrinks both."
_OTHERS = "Not identified: how a reward depends on the other agents' actions. Each value is an average over those."
_OFFLINE = "The learner never played, so it knows only where the demonstrated actions lead."


@configurable
class InverseRL(OffPolicyLearner):
    """Base class of inverse RL. A subclass trains the policy's logits as soft Q-values, and a `reward` model.

    Attributes:
        batch_size: Demonstrated rows in each step, over all agents. As many again come from the learners' own play.
        l2: Adds this times the sum of the squares of the policy's weights.
        rationality: The inverse temperature that the demonstrators are assumed to have. It only divides the reward.
    """

    data_use: ClassVar = "needed"
    needs_rewards: ClassVar = False
    recovers_reward: ClassVar = True
    action_kinds: ClassVar = ("listed",)

    learning_rate: Schedule = 3e-3  # type: ignore[assignment]
    gradient_steps: PositiveInt = 20
    n_step: Literal[1] = 1  # a reward belongs to one action
    l2: NonNegativeFloat = 5e-6
    rationality: PositiveFloat = 1.0

    def attach(self, policy: Any, context: LearnerContext) -> None:
        if self.plays and isinstance(context.games[0], LoggedGame):
            raise SparringError(f"The learner {self.name} has to play. Name a `game`, or set learner=iq-learn.")
        super().attach(policy, context)

    def build(self) -> None:
        self.reward = self.build_q_network(1)
        self.optimizer = self.adam(self.policy.module, l2=self.l2)

    def batch(self) -> Transitions:
        """A minibatch of demonstrations, and then one of rollouts if it plays."""
        assert self.logged
        sources = (self.logged, self.replay) if self.plays else (self.logged,)
        return Transitions.joined(*(source.sample(self.batch_size, self.rng) for source in sources))

    @torch.no_grad()
    def recovered(self) -> Recovered:
        assert self.data
        rows = self.data.rows
        probs, rewards = self.policy.head(*rows.inputs).probs(1.0), self.reward(rows.features, rows.seat)[0]
        table = reward_table(self.data.steps, self.layout, probs.numpy(), rewards.numpy() / self.rationality)
        notes = [_IDENTIFIED, _SHAPING, _SCALE]
        if len(self.layout.agents) > 1:
            notes.append(_OTHERS)
        if not self.plays:
            notes.append(_OFFLINE)
        return Recovered(table, notes)


def soft_value(head: Categorical) -> Tensor:
    """The log-sum-exp of Q over the legal actions."""
    return head.logits.logsumexp(-1)
