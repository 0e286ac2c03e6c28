"""The decoder layer of Llama, Mistral, Qwen2 and Qwen3, written out in far fewer operations than their own code has."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from sparring.policies.lm.engines.linear import FusedLinear, can_fuse

_FORWARDS = {f"{family}DecoderLayer.forward" for family in ("Llama", "Mistral", "Qwen2", "Qwen3")}


class Rotation(NamedTuple):
    """The rotary embedding of some tokens, [tokens, 1, d]. The first half of `sin` is negated."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def of(cls, cos: Tensor, sin: Tensor) -> "Rotation":
        """From the model's own, which are [1, tokens, d]."""
        first, second = sin.chunk(2, -1)
        return cls(cos.transpose(0, 1), torch.cat([-first, second], -1).transpose(0, 1))

    def __call__(self, x: Tensor) -> Tensor:
        return (x * self.cos).addcmul_(x.roll(x.shape[-1] // 2, -1), self.sin)


class FusedLayer:
    """Runs a layer on a flat run of tokens. It is good until a weight changes."""

    def __init__(self, layer: Any) -> None:
        self._attention = attention = layer.self_attn
        self._first_norm, self._second_norm = layer.input_layernorm, layer.post_attention_layernorm
        self._head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else ()
        self._qkv, self._out, self._gate_up, self._down = (FusedLinear(*group) for group in projections(layer))

    @staticmethod
    def fits(layer: Any) -> bool:
        if type(layer).forward.__qualname__ not in _FORWARDS or layer.mlp.config.hidden_act != "silu":
            return False
        return all(can_fuse(module) for group in projections(layer) for module in group)

    def __call__(
        self, x: Tensor, rotate: Rotation, attend: Callable[..., Tensor], *, gradient_only: bool = False
    ) -> Tensor:
        """[tokens, width] in and out. With `gradient_only` the last projection is left out, and the value is wrong."""
        attention = self._attention
        projected = self._qkv(_normed(x, self._first_norm)).view(len(x), -1, attention.head_dim)
        heads, kv_heads, _ = (size // attention.head_dim for size in self._qkv.sizes)
        both, value = projected.split([heads + kv_heads, kv_heads], 1)
        if self._head_norms:
            both = torch.cat([*map(_normed, both.split([heads, kv_heads], 1), self._head_norms)], 1)
        query, key = rotate(both).split([heads, kv_heads], 1)
        mixed = attend(query.unflatten(1, (kv_heads, -1)), key, value, attention.scaling)
        x = x + self._out(mixed.flatten(1))
        gate, up = self._gate_up(_normed(x, self._second_norm)).chunk(2, 1)
        return x + self._down(silu(gate) * up, gradient_only=gradient_only)


def projections(layer: Any) -> list[list[Any]]:
    """In groups that read one input."""
    attention, mlp = layer.self_attn, layer.mlp
    qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
    return [qkv, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]


def _normed(x: Tensor, norm: Any) -> Tensor:
    return rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)
