"""Faster or more precise kernels for linear layers, with their LoRA adapters."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.weak import WeakIdKeyDictionary

_FEW_ROWS = 192
_MOST_PACKED_BYTES = 2**30
_float32_copies = WeakIdKeyDictionary()  # of frozen heads, which all adapters on one base share
_float16_copies = WeakIdKeyDictionary()  # of frozen weights, packed for FBGEMM


class FusedLinear:
    """Linear layers that read one input, as one node of the autograd graph. It is good until a weight changes.

    Their adapters share one product with the input, and add to the outputs in place. An adapter in float32 on a
    bfloat16 model is cast down, as autocast and vLLM do.
    """

    def __init__(self, *modules: Any) -> None:
        bases = [getattr(module, "base_layer", module) for module in modules]
        self._weights, self._biases = [base.weight for base in bases], [base.bias for base in bases]
        dtype, downs = self._weights[0].dtype, []
        self._ups: list[Tensor | None] = [None] * len(modules)
        for index, module in enumerate(modules):
            if module is not bases[index]:
                [adapter] = module.active_adapters
                downs.append(module.lora_A[adapter].weight * module.scaling[adapter])
                self._ups[index] = module.lora_B[adapter].weight.to(dtype)
        self._down = torch.cat(downs).to(dtype) if downs else None

    def __call__(self, x: Tensor, *, gradient_only: bool = False) -> list[Tensor]:
        """Each layer's output for [rows, features]. With `gradient_only` the values are not computed."""
        if torch.is_grad_enabled():
            outputs = _Linear.apply(gradient_only, x, self._down, *self._weights, *self._ups)
        else:
            outputs = _outputs(x, self._weights, _low_rank(x, self._down, self._ups), self._ups)
        return [y if bias is None else y + bias for y, bias in zip(outputs, self._biases, strict=True)]


def can_fuse(module: Any) -> bool:
    """Whether it is a linear layer with at most one plain LoRA adapter."""
    if not hasattr(module, "lora_A"):
        return type(module) is nn.Linear
    from peft.tuners.lora import Linear

    if type(module) is not Linear or module.lora_variant or module.active_adapters != list(module.lora_B):
        return False
    [up, *more] = module.lora_B.values()
    return not more and up.bias is None and type(module.base_layer) is nn.Linear


def speed_up_linear_layers(model: Any) -> None:
    """For the model's own code. PEFT makes three more tensors of the output's size, which takes time and memory."""
    has_mkl = model.device.type == "cpu" and model.dtype == torch.float32
    for module in model.modules():
        if can_fuse(module) and (hasattr(module, "lora_A") or (has_mkl and min(module.weight.shape) >= 128)):
            module.forward = partial(_alone, module)


def pack_frozen_weights(model: Any) -> None:
    """Give a small float32 model on an x86 CPU a second copy of its frozen weights, which is half as much to read.

    It is in float16, and only of weights that this leaves as they are, as it does those that were published in 16 bits.
    The inputs, products and sums stay in float32.
    """
    if model.device.type != "cpu" or model.dtype != torch.float32 or torch.backends.quantized.engine != "x86":
        return
    linear = [module.weight for module in model.modules() if type(module) is nn.Linear]
    frozen = [weight for weight in linear if not weight.requires_grad and min(weight.shape) >= 128]
    for weight in frozen if sum(2 * weight.numel() for weight in frozen) <= _MOST_PACKED_BYTES else ():
        # By rows, to need little memory. The bound is float16's rounding next to 0.
        if weight not in _float16_copies and all((x.half() - x).abs().max() <= 2**-25 for x in weight.split(1024)):
            _float16_copies[weight] = torch.ops.quantized.linear_prepack_fp16(weight, None)


def keep_logits_in_float32(model: Any) -> None:
    """bfloat16 would round a logit of 20 to a multiple of 0.125, and move its probability by up to 6%."""
    head = model.get_output_embeddings()
    head = getattr(head, "base_layer", head)
    if isinstance(head, nn.Linear) and head.weight.dtype != torch.float32:
        head.forward = partial(_in_float32, head)  # type: ignore[method-assign]


def float32_weight(head: nn.Linear) -> Tensor:
    if head.weight.requires_grad or head.weight.dtype == torch.float32:
        return head.weight.float()
    if head.weight not in _float32_copies:
        _float32_copies[head.weight] = head.weight.float()
    return _float32_copies[head.weight]


def _in_float32(head: nn.Linear, x: Tensor) -> Tensor:
    return nn.functional.linear(x.float(), float32_weight(head), None if head.bias is None else head.bias.float())


def _alone(module: nn.Module, x: Tensor) -> Tensor:
    [output] = FusedLinear(module)(x.reshape(-1, x.shape[-1]))
    return output.contiguous().view(*x.shape[:-1], -1)


def product(x: Tensor, weight: Tensor) -> Tensor:
    """x W', without a gradient. On a CPU few rows, as in decoding, wait for the weight to be read."""
    if not x.is_cpu:
        return x @ weight.T
    packed = None if weight.requires_grad else _float16_copies.get(weight)
    if packed is not None:
        return torch.ops.quantized.linear_dynamic_fp16(x, packed)
    return (weight @ x.contiguous().T).T if len(x) <= _FEW_ROWS else x @ weight.T


def _low_rank(x: Tensor, down: Tensor | None, ups: Sequence[Tensor | None]) -> Sequence[Tensor]:
    """The input in each layer's adapter, [rank, rows]. MKL is several times faster with the rank as the first axis."""
    ranks = [0 if up is None else up.shape[1] for up in ups]
    return (x.T[:0] if down is None else down @ x.T).split(ranks)


def _outputs(
    x: Tensor, weights: Sequence[Tensor], lows: Sequence[Tensor], ups: Sequence[Tensor | None]
) -> list[Tensor]:
    return [
        product(x, weight) if up is None else product(x, weight).addmm_(low.T, up.T)
        for weight, low, up in zip(weights, lows, ups, strict=True)
    ]


class _Linear(torch.autograd.Function):
    """Autograd would make a gradient of the input's size for each weight and each adapter, and then add them up."""

    @staticmethod
    def forward(ctx: Any, gradient_only: bool, x: Tensor, down: Tensor | None, *matrices: Any) -> tuple[Tensor, ...]:
        weights, ups = matrices[: len(matrices) // 2], matrices[len(matrices) // 2 :]
        lows = _low_rank(x, down, ups)
        ctx.save_for_backward(x, down, *weights, *ups, *lows)
        if gradient_only:
            return tuple(x.new_zeros(()).expand(len(x), len(weight)) for weight in weights)
        return tuple(_outputs(x, weights, lows, ups))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, down, *saved = ctx.saved_tensors
        count = len(grads)
        weights, ups, lows = saved[:count], saved[count : 2 * count], saved[2 * count :]
        _, needs_x, _, *needed = ctx.needs_input_grad
        grad_x = grad_down = None
        if needs_x:
            grad_x = grads[0] @ weights[0]
            for grad, weight in zip(grads[1:], weights[1:], strict=True):
                grad_x.addmm_(grad, weight)
        if down is not None:
            grad_low = torch.cat([up.T @ grad.T for grad, up in zip(grads, ups, strict=True) if up is not None])
            grad_down = grad_low @ x
            if grad_x is not None:
                grad_x.addmm_(grad_low.T, down)
        grad_weights = [grad.T @ x if needed[index] else None for index, grad in enumerate(grads)]
        grad_ups = [(lows[index] @ grad).T if needed[count + index] else None for index, grad in enumerate(grads)]
        return None, grad_x, grad_down, *grad_weights, *grad_ups
