"""The one kind of network that policies and critics are made of."""

from itertools import pairwise
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

Activation = Literal["relu", "tanh", "silu"]


class Shape(NamedTuple):
    """`seats` agents share the weights or not. Where they do, `seat_input` tells them which one they are."""

    hidden: tuple[int, ...]
    activation: Activation = "relu"
    seats: int = 1
    shared: bool = True
    seat_input: bool = True
    layer_norm: bool = False


class Stack(nn.Module):
    """Several fully connected networks of one size, run as a batch. Weights start orthogonal, the last by `gain`."""

    def __init__(
        self, inputs: int, outputs: int, shape: Shape, draw: torch.Generator, copies: int = 1, gain: float = 1.0
    ) -> None:
        super().__init__()
        self._activation, self._layer_norm, self._layers = (
            getattr(nn.functional, shape.activation),
            shape.layer_norm,
            [],
        )
        for index, (before, after) in enumerate(pairwise([inputs, *shape.hidden, outputs])):
            weight, bias = nn.Parameter(torch.empty(copies, before, after)), nn.Parameter(torch.zeros(copies, 1, after))
            for copy in weight.detach():
                nn.init.orthogonal_(copy, gain if index == len(shape.hidden) else 2**0.5, draw)
            self.register_parameter(f"weight{index}", weight)
            self.register_parameter(f"bias{index}", bias)
            self._layers.append((weight, bias))

    def forward(self, inputs: Tensor) -> Tensor:
        """[rows, inputs] to [copies, rows, outputs]"""
        *hidden, (last_weight, last_bias) = self._layers
        values = inputs.expand(len(last_bias), -1, -1)
        for weight, bias in hidden:
            values = self._activation(torch.baddbmm(bias, values, weight))
            values = nn.functional.layer_norm(values, values.shape[-1:]) if self._layer_norm else values
        return torch.baddbmm(last_bias, values, last_weight)


class Seated(nn.Module):
    """A stack for all seats, or one for each.

    Attributes:
        stacks: Where they are not shared, in the order of the seats.
        scale: The mean and the std by which the first inputs are standardised, if they are.
    """

    scale: Tensor | None

    def __init__(
        self, inputs: int, outputs: int, shape: Shape, draw: torch.Generator, copies: int = 1, gain: float = 1.0
    ) -> None:
        super().__init__()
        self._outputs, self._copies = outputs, copies
        self._marks = torch.eye(shape.seats) if shape.shared and shape.seat_input and shape.seats > 1 else None
        inputs += 0 if self._marks is None else shape.seats
        count = 1 if shape.shared else shape.seats
        self.stacks = nn.ModuleList(Stack(inputs, outputs, shape, draw, copies, gain) for _ in range(count))
        self.register_buffer("scale", None)

    def standardize(self, samples: Tensor) -> None:
        """An input that is constant in the samples is only shifted, as it may vary elsewhere."""
        std, mean = torch.std_mean(samples, 0, correction=0)
        self.scale = torch.stack([mean, std.where(samples.amax(0) > samples.amin(0), 1.0)])

    def forward(self, inputs: Tensor, seat: Tensor) -> Tensor:
        """[..., inputs] and [...] to [copies, ..., outputs]"""
        if seat.ndim != 1:
            return self.forward(inputs.flatten(0, -2), seat.flatten()).unflatten(1, seat.shape)
        if self.scale is not None:
            mean, std = self.scale
            inputs = torch.cat([(inputs[:, : len(mean)] - mean) / std, inputs[:, len(mean) :]], 1)
        if len(self.stacks) == 1:
            return self.stacks[0](inputs if self._marks is None else torch.cat([inputs, self._marks[seat]], 1))
        outputs = inputs.new_zeros(self._copies, len(seat), self._outputs)
        for index, stack in enumerate(self.stacks):
            if len(rows := (seat == index).nonzero()[:, 0]):
                outputs = outputs.index_copy(1, rows, stack(inputs.index_select(0, rows)))
        return outputs
