"""Backpropagation through a small MLP without autograd, whose bookkeeping costs more than the arithmetic."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from sparring.policies.network.layers import AgentMLP

_ONE = torch.tensor(1.0)  # a Python number would be made a tensor in every call


def _tanh(values: Tensor) -> Tensor:
    """2 * sigmoid(2x) - 1, which takes a CPU half as long as `torch.tanh`."""
    values = values.add_(values).sigmoid_()
    return values.add_(values).sub_(_ONE)


# Each activation, in place, and its backward pass from the gradient and its output.
_ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
    "relu": (torch.relu_, lambda gradient, output: torch.ops.aten.threshold_backward.default(gradient, output, 0)),
    "tanh": (_tanh, torch.ops.aten.tanh_backward.default),
}


def can_backprop(module: nn.Module) -> bool:
    """Whether it is one plain MLP, which all agents share, and of which nothing is frozen."""
    if type(module) is not AgentMLP or not all(weight.requires_grad for weight in module.stacks.parameters()):
        return False
    shape = module.shape
    return shape.activation in _ACTIVATIONS and len(module.stacks) == module.copies == 1 and not shape.layer_norm


class Backprop:
    """The two passes through an MLP of which `can_backprop` is true. It follows the weights as they change in place.

    Attributes:
        weights: Its parameters.
        gradient: That of all weights in one vector, of which each weight's `grad` is a view.
    """

    def __init__(self, mlp: AgentMLP) -> None:
        self._mlp, self.weights = mlp, [*mlp.stacks.parameters()]
        self._activate, self._activate_backward = _ACTIVATIONS[mlp.shape.activation]
        self.gradient = torch.zeros(sum(sizes := [x.numel() for x in self.weights]))
        self._gradients = [*map(Tensor.view_as, self.gradient.split(sizes), self.weights)]
        matrices, gradients = [x.detach()[0] for x in self.weights], [x[0] for x in self._gradients]
        self._layers = [*zip(matrices[::2], matrices[1::2], strict=True)]
        transposed, by_bias = [x.T for x in matrices[::2]], [x[0] for x in gradients[1::2]]
        self._reversed = [*zip(transposed, gradients[::2], by_bias, strict=True)][::-1]
        self._inputs: list[Tensor] = []  # of each layer

    def forward(self, inputs: Tensor, seat: Tensor) -> Tensor:
        """[rows, inputs] to [rows, outputs]"""
        *hidden, (last_weight, last_bias) = self._layers
        self._inputs = [values := self._mlp.prepared(inputs, seat)]
        for weight, bias in hidden:
            values = self._activate(torch.addmm(bias, values, weight))
            self._inputs.append(values)
        return torch.addmm(last_bias, values, last_weight)

    def backward(self, gradient: Tensor) -> None:
        """Set each weight's `grad`, from the loss's gradient by the outputs of the latest `forward`."""
        for transposed, weight_gradient, bias_gradient in self._reversed:
            inputs = self._inputs.pop()
            torch.mm(inputs.t(), gradient, out=weight_gradient)
            torch.sum(gradient, 0, out=bias_gradient)
            if self._inputs:
                gradient = self._activate_backward(gradient.mm(transposed), inputs)
        for parameter, own in zip(self.weights, self._gradients, strict=True):
            parameter.grad = own
