"""A team's value from its agents' values. It never falls when one of those rises, so each may choose alone."""

import torch
from torch import Tensor, nn

from sparring.policies.network.layers import Shape, Stack

_WIDTH = 32


class Sum(nn.Module):
    def forward(self, q: Tensor, state: Tensor) -> Tensor:
        return q.sum(-1)


class Monotone(nn.Module):
    """A network of one hidden layer, whose weights other networks make from the state."""

    def __init__(self, agents: int, state_width: int, hidden: tuple[int, ...], draw: torch.Generator) -> None:
        super().__init__()
        parts = (agents * _WIDTH, hidden), (_WIDTH, ()), (_WIDTH, hidden), (1, (_WIDTH,))
        self.makers = nn.ModuleList(Stack(state_width, outputs, Shape(layers), draw) for outputs, layers in parts)

    def forward(self, q: Tensor, state: Tensor) -> Tensor:
        """[ticks, ..., agents] and [ticks, width] to [ticks, ...]"""
        w1, b1, w2, v = (maker(state)[0] for maker in self.makers)
        return mixed(q, w1.unflatten(1, (-1, _WIDTH)), b1, w2, v[:, 0])


def mixed(q: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, v: Tensor) -> Tensor:
    """`w1` is [ticks, agents, hidden], `b1` and `w2` are [ticks, hidden], and `v` is [ticks]."""
    hidden = nn.functional.elu(q.reshape(len(q), -1, q.shape[-1]) @ w1.abs() + b1[:, None])
    return ((hidden * w2.abs()[:, None]).sum(-1) + v[:, None]).reshape(q.shape[:-1])
