"""The one critic, and the one way to keep a slow copy of a network."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from sparring.games.layout import Layout
from sparring.policies.network.heads import chosen
from sparring.policies.network.layers import Seated, Shape


class Critic(nn.Module):
    """Several estimates of Q. With listed actions each has an output for every action; a point of a box is an input."""

    def __init__(self, layout: Layout, shape: Shape, draw: torch.Generator, copies: int = 2) -> None:
        super().__init__()
        self._listed, box = not layout.box, len(layout.box or ())
        self.layers = Seated(layout.width + box, len(layout.moves) or 1, shape, draw, copies)

    def forward(self, features: Tensor, seat: Tensor, action: Tensor | None = None) -> Tensor:
        """[copies, ...], or without an action [copies, ..., actions]"""
        if action is None:
            return self.layers(features, seat)
        if self._listed:
            return chosen(self.layers(features, seat), action)
        return self.layers(torch.cat([features, action], -1), seat)[..., 0]


class Target(nn.Module):
    """Is called like the network that it follows, and takes no gradient."""

    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self.copy = deepcopy(source).requires_grad_(False)
        self._pairs = list(zip(self.copy.parameters(), source.parameters(), strict=True))

    def forward(self, *arguments: Any) -> Any:
        return self.copy(*arguments)

    @torch.no_grad()
    def follow(self, rate: float = 1.0) -> None:
        """Go this share of the way to the source."""
        for own, source in self._pairs:
            own.lerp_(source, rate)
