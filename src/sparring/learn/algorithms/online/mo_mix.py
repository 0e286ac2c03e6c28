"""MO-MIX, and how a learner for teams reads the parts of a reward."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from sparring import SparringError, Steps
from sparring.games.wrappers.weighted import Weighted
from sparring.learn import QMIX, Metrics, Trajectories, Transitions, configurable
from sparring.policies.network.vectors import VectorNetwork


@configurable
class VectorQ(QMIX):
    """`qmix` on one `weighted` game. The `reward` of its transitions has the parts as its last axis."""

    def read_data(self) -> None:
        game, *others = self.context.games
        if others or not isinstance(game, Weighted):
            raise SparringError(f"The learner {self.name} needs one game with parts. Set game=weighted:GAME.")
        self.game = game
        super().read_data()

    def trajectories(self, steps: Steps) -> Trajectories:
        found = super().trajectories(steps)
        joint, reward = found.rows.take(found.joint_steps), torch.zeros(len(found.rows), len(self.game.parts))
        arrays = self.game.parts_of(joint.features.numpy(), joint.global_features.numpy(), joint.action.numpy())
        weights, parts = (torch.tensor(x, dtype=torch.float32) for x in arrays)
        if ((weights * parts).sum(-1) - joint.reward).abs().max() > 1e-3 * (1 + (weights * parts).abs().max()):
            raise SparringError(
                f"The rewards are not the weighted parts that restore() and reward_terms() of {self.game.name} give."
            )
        reward[found.joint_steps] = parts
        found.rows = replace(found.rows, reward=reward)
        return found


class Mixers(nn.ModuleList):
    """A mixer for each part: [parts, steps, agents] to [parts, steps]."""

    def forward(self, q: Tensor, state: Tensor) -> Tensor:
        return torch.stack([mix(own, state) for mix, own in zip(self, q, strict=True)])


@configurable
class MOMix(VectorQ):
    """MO-MIX: one team for every trade-off between several objectives, by QMIX with a value for each of them.

        y = r + gamma * Q_target(s', each agent's argmax of w . Q_i),  loss = |Q - y|^2

    r, Q and Q_i are vectors, and each objective has its own mixer. The game `weighted` draws w, and logs the
    undominated returns and their hypervolume. The policy is a `vector-network`. With one objective it is `qmix`.

    Paper: arXiv:2603.00730.
    Follows: our own reading of the abstract. The loss is ours, and so is a network for each objective. Weights are
    uniform, where the paper steers them towards gaps in the results.

    Attributes:
        mixer: `monotone`, or `sum`. Only under a sum are the agents' own choices sure to be the best for w . Q.
        epsilon, target_rate, critic_hidden: As in `qmix`.
    """

    policy_class: ClassVar = VectorNetwork

    mixer: Literal["monotone", "sum"] = "monotone"

    def build(self) -> None:
        if not self.game.same_weights:
            raise SparringError("In mo-mix the whole team has the same weights. For one set each, try ma-usfa.")
        super().build()

    def build_mixer(self) -> nn.Module:
        build = super().build_mixer
        return Mixers(build() for _ in self.game.parts)

    def agent_values(self, network: Any, features: Tensor, seat: Tensor) -> Tensor:
        return network(features, seat)

    def losses(self, batch: Transitions, own: Tensor, value: Tensor, error: Tensor) -> Metrics:
        return {"loss": error * len(value)}  # `error` is a mean over the parts too
