from dataclasses import replace
from typing import ClassVar

import torch
from pydantic import PositiveInt

from sparring.learn import PPO, Fraction, Schedule, Trajectories, configurable
from sparring.policies.network.messages import MessageNetwork
from sparring.tables import Steps


@configurable
class HAMMER(PPO):
    """HAMMER: PPO for agents that each get a learned message from a centre, which sees all their features.

        m_i = head_i(encoder(o_1 .. o_n)),  policy_i = policy(o_i, m_i)

    It trains a `message-network`, and has the settings of `ppo`. Each agent learns from its own reward. The messages
    are computed again in the update, so the policy's gradient trains the centre, which is needed in play too.

    Paper: arXiv:2102.00824.
    Follows: the authors' code, with `ppo`'s GAE. Ours: the critic reads what the centre reads, in place of its message.
    """

    policy_class: ClassVar = MessageNetwork

    gamma: Fraction = 0.95
    epochs: PositiveInt = 8
    entropy_coef: Schedule = 0.01  # type: ignore[assignment]

    def build(self) -> None:
        self.require_team()
        self.own_layout = self.layout
        self.layout = replace(self.layout, widths=dict.fromkeys(self.layout.agents, sum(self.policy.sizes)))
        super().build()

    def trajectories(self, steps: Steps) -> Trajectories:
        """Each row's features are widened by what the centre read, so that shuffled rows are enough for it."""
        trajectories = Trajectories(steps, self.own_layout, self.gamma, self.policy.noise_columns)
        rows, joint = trajectories.rows, torch.from_numpy(trajectories.joint_steps)
        features = self.policy.widened(rows.features, joint, [*rows.extra.values()])
        trajectories.rows = replace(
            rows, features=features, next_features=self.policy.widened(rows.next_features, joint)
        )
        return trajectories
