"""Randomized entity-wise factorization (REFIL): QMIX that also learns the team's value from imagined halves of it."""

from dataclasses import replace
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from sparring.core.errors import SparringError
from sparring.credit.estimator import Fraction
from sparring.learn.algorithms.base import Metrics, configurable
from sparring.learn.algorithms.online.qmix import QMIX
from sparring.learn.transitions import Transitions
from sparring.policies.network.sets import SetLayers, SetNetwork

_WIDTH = 32


class EntityMixer(nn.Module):
    """A monotonic mixer, whose weights for each agent are made by attention over that agent's entities."""

    def __init__(self, layers: SetLayers) -> None:
        super().__init__()
        self.layers, layers.nearest = layers, None  # it never plays, so it may see them all

    def forward(self, q: Tensor, state: Tensor, masks: Tensor | None = None) -> Tensor:
        """[steps, agents] values, or [masks, steps, agents] under `masks`, and all agents' features, to [steps]."""
        views, seat = state.unflatten(1, (q.shape[-1], -1)), torch.arange(q.shape[-1])
        made = self.layers(views, seat.expand(views.shape[:-1]))[0]
        b1, w2, v = made[..., _WIDTH:].mean(1).split(_WIDTH, -1)
        if masks is not None:
            made = self.layers(views.expand(len(masks), -1, -1, -1), seat.expand(q.shape), masks)[0]
        first = (q[..., None] * made[..., :_WIDTH].softmax(-1)).sum(-2 if masks is None else (0, -2))
        return (nn.functional.elu(first + b1) * w2.softmax(-1)).sum(-1) + v[:, 0]


@configurable
class REFIL(QMIX):
    """REFIL: QMIX for a `set-network`, with a second loss in which the entities are split into two random sides.

        loss = (1 - weight) * (Q - y)^2 + weight * (Q_imagined - y)^2

    Q_imagined mixes two values for each agent: seeing only its own side, and only the other. Each has first-layer
    weights that were made under its own mask. Mixing weights come from a softmax. Play uses no split. The kind `agents`
    must list all the others in the game's order, and any other kind must have the same order in every view.

    Paper: arXiv:2006.04222.
    Follows: the authors' code, with the differences of `qmix`. Ours: a split for each step and not each episode, the
    agents' views in place of a state, and one network that makes all the mixer's weights.

    Attributes:
        weight: Of the imagined loss. 0 is QMIX with attention.
        critic_hidden: The widths of the layers that make the mixer's weights. By default the policy's.
    """

    policy_class: ClassVar = SetNetwork

    mixer: Literal["monotone"] = "monotone"
    weight: Fraction = 0.5

    def build_mixer(self) -> nn.Module:
        """Its weights start even."""
        return EntityMixer(self.policy.layers(0, 3 * _WIDTH + 1, self.critic_shape, self.rng, gain=0.01))

    def build(self) -> None:
        super().build()
        players = count = len(self.layout.agents)
        columns = []
        for kind, size, _ in self.layout.entities[1:]:
            if kind != "agents":
                columns.append(torch.arange(count, count := count + size).expand(players, -1))
            elif size == players - 1:
                columns.append(torch.arange(size) + (torch.arange(size) >= torch.arange(players)[:, None]))
            else:
                raise SparringError(f"refil needs all {players - 1} other agents among the entities, not {size}.")
        self.listed, self.count = torch.cat(columns, 1), count  # who is in each place of each view; agents come first

    def split(self, steps: int) -> Tensor:
        """[steps, agents, entities of a view]: which are on that agent's side."""
        side = torch.rand(steps, self.count, generator=self.rng) < torch.rand(steps, 1, generator=self.rng)
        return side[:, self.listed] == side[:, : len(self.listed), None]

    def step(self, batch: Transitions) -> Metrics:
        none = batch.global_features[..., :0]  # they are not entities, so the mixer gets the views
        return super().step(replace(batch, global_features=none, next_global_features=none))

    def losses(self, batch: Transitions, own: Tensor, value: Tensor, error: Tensor) -> Metrics:
        if not self.weight:
            return {"loss": error}
        (state, _), same, y = batch.states(), self.split(len(batch)), self.targets(batch)
        masks = torch.stack([same, ~same])
        features, seat, action = (x.expand(2, *x.shape) for x in (batch.features, batch.seat, batch.action))
        halves = self.policy.module(features, seat, masks)[0].gather(-1, action[..., None])[..., 0]
        imagined = (self.mix(halves, state, masks) - y).square().mean()
        return {"loss": error.lerp(imagined, self.weight), "imagined_loss": imagined}
