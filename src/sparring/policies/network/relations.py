"""Layers over lists of entities. No weight depends on how many there are, and no output on their order."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from sparring.games.interface import Entities
from sparring.policies.network.layers import Shape, Stack

AGENTS = "agents"  # the kind that lists the other agents, in the order of their seats
Graph = dict[str, Tensor]  # for each kind, [..., count] weights that sum to 1


class Scene(NamedTuple):
    own: Tensor  # [..., width]
    kinds: dict[str, Tensor]  # each [..., count, width]

    @classmethod
    def of(cls, features: Tensor, entities: Entities) -> Self:
        sizes = [count * width for _, count, width in entities]
        own, *runs = features[..., : sum(sizes)].split(sizes, -1)
        return cls(own, {kind: x.unflatten(-1, shape) for (kind, *shape), x in zip(entities[1:], runs, strict=True)})

    @property
    def players(self) -> int:
        return self.kinds[AGENTS].shape[-2] + 1

    def even(self) -> Graph:
        return {kind: x.new_zeros(x.shape[:-1]).softmax(-1) for kind, x in self.kinds.items()}


class Attention(nn.Module):
    """A head for each latent. A linear key times a linear query is one bilinear form, so that is what it keeps."""

    def __init__(self, entities: Entities, latents: int, draw: torch.Generator) -> None:
        super().__init__()
        own, *self._widths = (width for *_, width in entities)
        self.forms = nn.Parameter(torch.randn(latents, own + 1, sum(self._widths), generator=draw) / (own + 1) ** 0.5)

    def forward(self, scene: Scene, latent: Tensor) -> Graph:
        """`latent` is broadcast against the scene's rows."""
        keys = (nn.functional.pad(scene.own, (0, 1), value=1.0)[..., None] * self.forms[latent]).sum(-2)
        pairs = zip(scene.kinds.items(), keys.split(self._widths, -1), strict=True)
        return {kind: (x * key[..., None, :]).sum(-1).softmax(-1) for (kind, x), key in pairs}


class Reader(nn.Module):
    """An agent's own features, its latent, and for each kind the graph's mean of what it makes of the entities."""

    def __init__(self, entities: Entities, latents: int, size: int, draw: torch.Generator) -> None:
        super().__init__()
        own, *widths = (width for *_, width in entities)
        self.values = nn.ModuleList(Stack(own + width, size, Shape(()), draw, gain=3.0) for width in widths)
        self.width, self._marks = own + latents + size * len(widths), torch.eye(latents)

    def forward(self, scene: Scene, graph: Graph, latent: Tensor) -> Tensor:
        parts = [scene.own, self._marks[latent]]
        for value, (kind, x) in zip(self.values, scene.kinds.items(), strict=True):
            parts.append(pooled(graph[kind], through(value, [scene.own[..., None, :], x]).relu()))
        return side_by_side(parts)


class Relations(nn.Module):
    """The three parts of MRA's policy: `prior` is psi, `attention` phi, and `reader` with `actor` theta."""

    def __init__(self, entities: Entities, moves: int, latents: int, shape: Shape, draw: torch.Generator) -> None:
        super().__init__()
        self.prior = Stack(1, latents, Shape((32,), "tanh"), draw, gain=0.01)
        self.attention = Attention(entities, latents, draw)
        self.reader = Reader(entities, latents, shape.hidden[0], draw)
        self.actor = Stack(self.reader.width, moves, shape, draw, gain=0.01)

    def chances(self, players: int) -> Tensor:
        """Of each latent. The input is centred on 3 agents, and stays bounded however many there are."""
        return (self.prior(torch.tensor([[6 / players - 2]]))[0, 0] / 4).softmax(-1)

    def forward(self, scene: Scene, graph: Graph, latent: Tensor) -> Tensor:
        return through(self.actor, [self.reader(scene, graph, latent)])


def pooled(weights: Tensor, values: Tensor) -> Tensor:
    """[..., count] and [..., count, width] to [..., width]"""
    return (weights[..., None] * values).sum(-2)


def side_by_side(parts: Sequence[Tensor]) -> Tensor:
    """Joined on the last axis, and broadcast on the others."""
    rows = np.broadcast_shapes(*(x.shape[:-1] for x in parts))
    return torch.cat([x.expand(*rows, -1) for x in parts], -1)


def through(stack: nn.Module, parts: Sequence[Tensor]) -> Tensor:
    inputs = side_by_side(parts)
    return stack(inputs.flatten(0, -2))[0].unflatten(0, inputs.shape[:-1])
