"""Faster or more precise kernels for linear layers, with their LoRA adapters."""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.weak import WeakIdKeyDictionary

_FEW_ROWS = 192
_HAS_MKL = torch.backends.mkl.is_available()
_MOST_PACKED = 2**29  # weights
_float32_copies = WeakIdKeyDictionary()  # of frozen heads, which all adapters on one base share
_float16_copies = WeakIdKeyDictionary()  # packed for FBGEMM, by a group's first weight and then by its size


class FusedLinear:
    """Linear layers that read one input, as one layer and one node of the graph. It is good until a weight changes.

    Their adapters are one adapter too, which adds to the output in place. One in float32 on a bfloat16 model is cast
    down, as autocast and vLLM do.
    """

    def __init__(self, *modules: Any) -> None:
        bases = [getattr(module, "base_layer", module) for module in modules]
        self.weights = [base.weight for base in bases]
        self.sizes, first = [len(weight) for weight in self.weights], self.weights[0]
        self._packed = None if first.requires_grad else _float16_copies.get(first, {}).get(len(bases))
        self._biases = []  # joined at each call, which may be the first that wants their gradient
        if any(base.bias is not None for base in bases):
            self._biases = [first.new_zeros(len(base.weight)) if base.bias is None else base.bias for base in bases]
        self.ranks, self._scales, self._adapters = [0] * len(bases), list[float](), list[Tensor]()
        for index, module in enumerate(modules):
            if module is not bases[index]:
                [name] = module.active_adapters
                self.ranks[index] = module.r[name]
                self._scales += [module.scaling[name]]
                self._adapters += [module.lora_A[name].weight, module.lora_B[name].weight]

    def __call__(self, x: Tensor, *, gradient_only: bool = False) -> Tensor:
        """The layers' outputs side by side, for [rows, features]. With `gradient_only` the values are not computed."""
        if torch.is_grad_enabled():
            y = _Linear.apply(self, gradient_only, x, *self.weights, *self._adapters)
        else:
            y = self.output(x, self.low_rank(x))
        return y + torch.cat(self._biases) if self._biases else y

    def low_rank(self, x: Tensor) -> Tensor | None:
        """[ranks, rows]. MKL is several times faster with the rank as the first axis."""
        return torch.mm(self.down, x.T) if self._adapters else None

    def output(self, x: Tensor, low: Tensor | None) -> Tensor:
        """On a CPU few rows, as in decoding, wait for the weights to be read."""
        few = _on_mkl(x) and len(x) <= _FEW_ROWS
        if few and self._packed is not None:
            y = torch.ops.quantized.linear_dynamic_fp16(x, self._packed)
        elif few:
            y = torch.cat([_transposed_product(x, weight) for weight in self.weights], 1)
        else:
            y = x.new_empty(len(x), sum(self.sizes))
            for weight, part in zip(self.weights, y.split(self.sizes, 1), strict=True):
                torch.mm(x, weight.T, out=part)
        return y if low is None else y.addmm_(low.T, self.up)

    @cached_property
    def down(self) -> Tensor:
        """[ranks, inputs], with the adapters' scales in it."""
        return self.scaled(self._adapters[::2]).to(self.weights[0].dtype)

    @cached_property
    def up(self) -> Tensor:
        """[ranks, outputs], block-diagonal."""
        ups, empty = iter(self._adapters[1::2]), self._adapters[0].new_empty
        blocks = [next(ups).T if rank else empty(0, size) for rank, size in zip(self.ranks, self.sizes, strict=True)]
        return torch.block_diag(*blocks).to(self.weights[0].dtype)

    def scaled(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([part * scale for part, scale in zip(parts, self._scales, strict=True)])


class _Linear(torch.autograd.Function):
    """Autograd would make a gradient of the input's size for each weight and each adapter, and then add them up."""

    @staticmethod
    def forward(ctx: Any, linear: FusedLinear, gradient_only: bool, x: Tensor, *matrices: Tensor) -> Tensor:
        ctx.linear, low = linear, linear.low_rank(x)
        ctx.save_for_backward(x, low, *matrices)
        return x.new_zeros(()).expand(len(x), sum(linear.sizes)) if gradient_only else linear.output(x, low)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        linear, (x, low, *matrices) = ctx.linear, ctx.saved_tensors
        parts, (_, _, needs_x, *needed) = grad.split(linear.sizes, 1), ctx.needs_input_grad
        grad_x, grad_adapters = None, []
        if needs_x and _on_mkl(x) and 8 < len(x) <= 64:
            grad_x = reduce(torch.add, map(_transposed_product, parts, (weight.T for weight in matrices))).contiguous()
        elif needs_x:
            grad_x = parts[0] @ matrices[0]
            for part, weight in zip(parts[1:], matrices[1:], strict=False):
                grad_x.addmm_(part, weight)
        if low is not None:
            adapted = [(part, own) for part, own in zip(parts, low.split(linear.ranks), strict=True) if len(own)]
            ups = matrices[len(parts) + 1 :: 2]
            grad_lows = [up.to(x.dtype).T @ part.T for up, (part, _) in zip(ups, adapted, strict=True)]
            grad_downs = (linear.scaled(grad_lows) @ x).split([len(own) for _, own in adapted])
            for grad_down, (part, own) in zip(grad_downs, adapted, strict=True):
                grad_adapters += [grad_down, (own @ part).T]
            if grad_x is not None:
                grad_x.addmm_(torch.cat(grad_lows).T, linear.down)
        grad_weights = [part.T @ x if wanted else None for part, wanted in zip(parts, needed, strict=False)]
        return None, None, grad_x, *grad_weights, *grad_adapters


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
    for module in model.modules():
        if can_fuse(module) and (
            hasattr(module, "lora_A") or (_on_mkl(module.weight) and min(module.weight.shape) >= 128)
        ):
            module.forward = partial(_alone, module)


def pack_frozen_weights(groups: Iterable[Sequence[Any]]) -> None:
    """Give the frozen float32 weights of a small model on an x86 CPU a second copy, which is half as much to read.

    It is in float16, and only of weights that this leaves as they are, as it does those that were published in 16 bits.
    The inputs, products and sums stay in float32. Each group of linear layers is to be one `FusedLinear`.
    """
    weights = [[getattr(module, "base_layer", module).weight for module in group] for group in groups]
    frozen = [group for group in weights if all(map(_can_pack, group))]
    if torch.backends.quantized.engine != "x86" or sum(x.numel() for group in frozen for x in group) > _MOST_PACKED:
        return
    for group in frozen:
        copies = _float16_copies.setdefault(group[0], {})
        if len(group) not in copies and all(map(_is_float16, group)):
            joined = torch.cat(group) if len(group) > 1 else group[0]
            copies[len(group)] = torch.ops.quantized.linear_prepack_fp16(joined, None)


def _on_mkl(x: Tensor) -> bool:
    return _HAS_MKL and x.is_cpu and x.dtype == torch.float32


def _transposed_product(x: Tensor, weight: Tensor) -> Tensor:
    """x W' for few rows. MKL computes W x' much faster, above all for a multiple of 16."""
    padded = nn.functional.pad(x, (0, 0, 0, -len(x) % 16 if len(x) > 8 else 0))
    return (weight @ padded.contiguous().T).T[: len(x)]


def _can_pack(weight: Tensor) -> bool:
    return _on_mkl(weight) and not weight.requires_grad and weight.shape[1] >= 128


def _is_float16(weight: Tensor) -> bool:
    """By rows, to need little memory. The bound is float16's rounding next to 0."""
    return all((rows.half() - rows).abs().max() <= 2**-25 for rows in weight.split(256))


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
    return FusedLinear(module)(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)
