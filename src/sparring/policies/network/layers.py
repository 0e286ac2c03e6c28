"""The multilayer perceptrons (MLPs) that policies and critics are made of, Q-networks and target networks."""

from copy import deepcopy
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from sparring.games.layout import Layout
from sparring.policies.network.distributions import gather_action

Activation = Literal["relu", "tanh", "silu"]
_ACTIVATIONS: dict[str, Any] = {"relu": torch.relu, "tanh": torch.tanh, "silu": nn.functional.silu}


class MLPShape(NamedTuple):
    """An MLP's architecture, for `seats` agents. Where they share weights, `seat_input` tells them apart."""

    hidden: tuple[int, ...]
    activation: Activation = "relu"
    seats: int = 1
    shared: bool = True
    seat_input: bool = True
    layer_norm: bool = False


class EnsembleMLP(nn.Module):
    """An ensemble of MLPs of one size, run as a batch. Weights start orthogonal, and the last layer's has `gain`."""

    def __init__(
        self, inputs: int, outputs: int, shape: MLPShape, generator: torch.Generator, copies: int = 1, gain: float = 1.0
    ) -> None:
        super().__init__()
        self._activation, self._layer_norm = _ACTIVATIONS[shape.activation], shape.layer_norm
        self._layers: list[tuple[Tensor, Tensor]] = []
        for index, (before, after) in enumerate(pairwise([inputs, *shape.hidden, outputs])):
            weight, bias = nn.Parameter(torch.empty(copies, before, after)), nn.Parameter(torch.zeros(copies, 1, after))
            for copy in weight.detach():
                nn.init.orthogonal_(copy, gain if index == len(shape.hidden) else 2**0.5, generator)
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


class AgentMLP(nn.Module):
    """An MLP ensemble that all agents share, or one for each agent.

    Attributes:
        stacks: Where they are not shared, in the order of the agents.
        scale: The mean and the std by which the first inputs are standardised, if they are.
    """

    scale: Tensor | None

    def __init__(
        self, inputs: int, outputs: int, shape: MLPShape, generator: torch.Generator, copies: int = 1, gain: float = 1.0
    ) -> None:
        super().__init__()
        self.shape, self.copies, self._outputs = shape, copies, outputs
        self._one_hot = torch.eye(shape.seats) if shape.shared and shape.seat_input and shape.seats > 1 else None
        inputs += 0 if self._one_hot is None else shape.seats
        count = 1 if shape.shared else shape.seats
        self.stacks = nn.ModuleList(EnsembleMLP(inputs, outputs, shape, generator, copies, gain) for _ in range(count))
        self.register_buffer("scale", None)

    def standardize(self, samples: Tensor) -> None:
        """Scale the inputs to z-scores over these samples. A constant one is only shifted, as it may vary elsewhere."""
        std, mean = torch.std_mean(samples, 0, correction=0)
        self.scale = torch.stack([mean, std.where(samples.amax(0) > samples.amin(0), 1.0)])

    def prepared(self, inputs: Tensor, seat: Tensor) -> Tensor:
        """What the first layer reads: [rows, inputs], standardised and with the agent as one-hot, where it does so."""
        if (scale := self.scale) is not None:
            mean, std = scale
            inputs = torch.cat([(inputs[:, : len(mean)] - mean) / std, inputs[:, len(mean) :]], 1)
        return inputs if self._one_hot is None else torch.cat([inputs, self._one_hot[seat]], 1)

    def forward(self, inputs: Tensor, seat: Tensor) -> Tensor:
        """[..., inputs] and [...] to [copies, ..., outputs]"""
        if seat.ndim != 1:
            return self.forward(inputs.flatten(0, -2), seat.flatten()).unflatten(1, seat.shape)
        inputs, stacks = self.prepared(inputs, seat), [*self.stacks]
        if len(stacks) == 1:
            return stacks[0].forward(inputs)
        outputs = inputs.new_zeros(self.copies, len(seat), self._outputs)
        for index, stack in enumerate(stacks):
            rows = (seat == index).nonzero()[:, 0]
            if len(rows):
                outputs = outputs.index_copy(1, rows, stack(inputs.index_select(0, rows)))
        return outputs


class QNetwork(nn.Module):
    """An ensemble of Q-functions. Each listed action has an output, and a continuous action is an input."""

    def __init__(
        self, layout: Layout, shape: MLPShape, generator: torch.Generator, copies: int = 2, layers: Any = None
    ) -> None:
        """`layers` is a policy's method of that name, for critics of its kind in place of MLPs."""
        super().__init__()
        self._listed, box, outputs = not layout.box, len(layout.box or ()), len(layout.actions) or 1
        inputs = box if layers else layout.width + box
        self.layers: Any = (layers or AgentMLP)(inputs, outputs, shape, generator, copies)

    def forward(self, features: Tensor, seat: Tensor, action: Tensor | None = None) -> Tensor:
        """[copies, ...], or without an action [copies, ..., actions]"""
        if action is None:
            return self.layers(features, seat)
        if self._listed:
            return gather_action(self.layers(features, seat), action)
        return self.layers(torch.cat([features, action], -1), seat)[..., 0]


class TargetNetwork(nn.Module):
    """A target network: a slow copy of a module, which is called as that is and takes no gradient."""

    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self.copy = deepcopy(source).requires_grad_(False)
        self._pairs = list(zip(self.copy.parameters(), source.parameters(), strict=True))

    def forward(self, *arguments: Any) -> Any:
        return self.copy(*arguments)

    @torch.no_grad()
    def soft_update(self, rate: float = 1.0) -> None:
        """Polyak averaging: go this share of the way to the source. At 1 it is a copy."""
        for own, source in self._pairs:
            own.lerp_(source, rate)
