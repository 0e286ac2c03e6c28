"""A Transformers model that runs a chosen range of its layers, with attention supplied by the caller.

It goes through Transformers' attention interface, so the model's own code still does everything else, and a
call from outside behaves as it always did. Its linear layers get faster or more precise kernels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from sparring.policies.lm.model import decoder_layers, frozen_depth

# (layer, query [tokens, kv heads, group, d], key and value [tokens, kv heads, d], scale) -> shaped as query
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]
_NAME = "sparring"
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


def _speed_up_linear_layers(model: Any) -> None:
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


class Unsupported(Exception):
    """The packed engine cannot run this model. The message says why."""


@dataclass
class _Pass:
    attend: Attend
    layers: range
    boundary: int
    given: Tensor | None  # stands in for the frozen layers' output
    frozen: Tensor | None = None
    layer: int = 0


class Decoder:
    """The body and head of a model.

    Attributes:
        depth: The number of layers.
        frozen_depth: How many of the lowest layers are frozen under trainable ones; 0 if nothing above them is trained.
        reach: The longest sequence in which every token sees all earlier ones.
    """

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
        if kinds:
            raise Unsupported(f"it has layers of type {', '.join(sorted(kinds))}")
        if config._attn_implementation not in ("sdpa", _NAME):
            raise Unsupported("it does not use PyTorch's attention")
        self.body, self.head, self.device = model.base_model, model.get_output_embeddings(), model.device
        if not isinstance(self.head, nn.Linear):
            raise Unsupported("its output head is not a plain linear layer")
        layers = decoder_layers(model)
        self.depth, self.frozen_depth = len(layers), frozen_depth(model, layers)
        self.reach: float = getattr(config, "sliding_window", None) or float("inf")
        AttentionInterface.register(_NAME, _attention)
        AttentionMaskInterface.register(_NAME, sdpa_mask)
        model.set_attn_implementation(_NAME)
        for index, layer in enumerate(layers):
            layer.forward = partial(_gated_layer, layer, index)
        _speed_up_linear_layers(model)

    def run(
        self, tokens: Tensor, positions: Tensor, attend: Attend, layers: range, frozen: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The final hidden states of a flat run of tokens, and the frozen layers' output for them.

        If `layers` starts above the frozen layers, `frozen` stands in for their output. If it stops there, only the
        second result has a meaning.
        """
        state = _Pass(attend, layers, self.frozen_depth, frozen)
        output = self.body(
            input_ids=tokens[None],
            position_ids=positions[None],
            attention_mask=torch.ones(1, 1, 1, 1, dtype=torch.bool, device=self.device),  # 4-D: none is built
            use_cache=False,
            sparring_pass=state,
        )
        if state.frozen is None:
            raise Unsupported("it does not hand extra arguments on to its layers")
        return output.last_hidden_state[0], state.frozen


def _gated_layer(layer: nn.Module, index: int, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if state := kwargs.get("sparring_pass"):
        if index == state.boundary:
            hidden = hidden if state.given is None else state.given[None]
            state.frozen = hidden[0].detach()
        if index not in state.layers:
            return hidden
        state.layer = index
    return type(layer).forward(layer, hidden, *args, **kwargs)


def _attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    state = kwargs.pop("sparring_pass", None)
    if state is None:
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)
    for extra in ("softcap", "s_aux", "position_bias"):
        if kwargs.get(extra) is not None:
            raise Unsupported(f"its attention uses {extra}")
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    output = state.attend(state.layer, query.unflatten(1, (key.shape[1], -1)), key, value, scale)
    return output.flatten(1, 2)[None], None
