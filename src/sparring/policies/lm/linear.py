"""Faster or more precise ways to run a model's linear layers, with the same weights."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

_float32_copies = WeakIdKeyDictionary()  # of frozen heads, which all adapters on one base share


def keep_logits_in_float32(model: Any) -> None:
    """bfloat16 would round a logit of 20 to a multiple of 0.125, and move its probability by up to 6%."""
    head = model.get_output_embeddings()
    head = getattr(head, "base_layer", head)
    if isinstance(head, nn.Linear) and head.weight.dtype != torch.float32:
        head.forward = partial(_in_float32, head)  # type: ignore[method-assign]


def _in_float32(head: nn.Linear, x: Tensor) -> Tensor:
    if not head.weight.requires_grad and head.weight not in _float32_copies:
        _float32_copies[head.weight] = head.weight.float()
    weight = head.weight.float() if head.weight.requires_grad else _float32_copies[head.weight]
    return nn.functional.linear(x.float(), weight, None if head.bias is None else head.bias.float())


def speed_up(model: Any) -> None:
    has_mkl = model.device.type == "cpu" and model.dtype == torch.float32 and torch.backends.mkl.is_available()
    for module in model.modules():
        if has_mkl and type(module) is nn.Linear and min(module.weight.shape) >= 128:
            module.forward = partial(_few_rows, module)  # type: ignore[method-assign]
        elif _is_plain_lora(module):
            module.forward = partial(_lora_in_place, module, *module.active_adapters)


def _few_rows(module: nn.Linear, x: Tensor) -> Tensor:
    """For a few dozen rows, as in decoding, MKL on Intel CPUs computes W x' much faster than x W'."""
    rows = x.numel() // x.shape[-1]
    if not 8 <= rows <= 56:
        return nn.functional.linear(x, module.weight, module.bias)
    output = (module.weight @ x.reshape(rows, -1).T).T.contiguous().view(*x.shape[:-1], -1)
    return output if module.bias is None else output + module.bias


def _is_plain_lora(module: Any) -> bool:
    if not hasattr(module, "lora_A"):
        return False
    from peft.tuners.lora import Linear

    if type(module) is not Linear or module.lora_variant or module.active_adapters != list(module.lora_B):
        return False
    [up, *more] = module.lora_B.values()
    return not more and up.bias is None and up.weight.dtype == module.base_layer.weight.dtype


def _lora_in_place(module: Any, adapter: str, x: Tensor) -> Tensor:
    """PEFT makes three more tensors of the output's size. They take time, and leave holes in the heap."""
    rows = x.reshape(-1, x.shape[-1])
    down, up = module.lora_A[adapter].weight, module.lora_B[adapter].weight
    output = module.base_layer(rows).addmm_(rows @ down.T, up.T, alpha=module.scaling[adapter])
    return output.view(*x.shape[:-1], -1)
