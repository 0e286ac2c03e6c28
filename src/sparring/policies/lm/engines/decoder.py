"""A Transformers model that runs a chosen range of its layers, with attention supplied by the caller.

It goes through Transformers' attention interface, so the model's own code still does everything else, and a call from
outside behaves as it always did. Only the layers of the Llama family are replaced, inside such a pass.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from sparring.policies.lm.engines.linear import speed_up_linear_layers
from sparring.policies.lm.engines.llama import FusedLayer, Rotation, projections
from sparring.policies.lm.model import decoder_layers, frozen_depth

# (layer, query [tokens, kv heads, group, d], key and value [tokens, kv heads, d], scale) -> shaped as query
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]
_NAME = "sparring"


class Unsupported(Exception):
    """The packed engine cannot run this model. The message says why."""


@dataclass
class _Pass:
    attend: Attend
    layers: range
    boundary: int  # the first layer above the frozen ones
    given: Tensor | None
    record: bool
    fused: dict[int, FusedLayer] | None
    stream: list[Tensor] = field(default_factory=list)
    rotation: Rotation | None = None
    layer: int = 0


class Decoder:
    """The body and head of a model.

    The *stream* of some tokens is [tokens, n, width]: the frozen layers' output, and if it was recorded, the output of
    each layer above them.

    Attributes:
        depth: The number of layers.
        frozen_depth: How many of the lowest layers are frozen under trainable ones; 0 if nothing above them is trained.
        reach: The longest sequence in which every token sees all earlier ones.
        fused: Whether its layers run as `FusedLayer`s. Only those gain from a recorded stream.
        linear_groups: Its layers' linear layers, in the groups that run as one.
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
        self.fused = all(map(FusedLayer.fits, layers))
        alone = [[module] for module in layers.modules() if type(module) is nn.Linear]
        self.linear_groups = [group for layer in layers for group in projections(layer)] if self.fused else alone
        AttentionInterface.register(_NAME, _attention)
        AttentionMaskInterface.register(_NAME, sdpa_mask)
        model.set_attn_implementation(_NAME)
        for index, layer in enumerate(layers):
            layer.forward = partial(_gated_layer, layer, index, self.fused)
        speed_up_linear_layers(model)

    def run(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        layers: range,
        given: Tensor | None = None,
        *,
        record: bool = False,
        fused: dict[int, FusedLayer] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The final hidden states of a flat run of tokens, and their stream.

        If `layers` stops at the frozen layers, only the stream has a meaning.

        Args:
            given: Their stream, which stands in for the frozen layers. If it was recorded, at these weights, no layer
                runs now: each runs in the backward pass, as in activation checkpointing.
            fused: A dict that passes may share while the weights stay the same.
        """
        state = _Pass(attend, layers, self.frozen_depth, given, record, fused)
        output = self.body(
            input_ids=tokens[None],
            position_ids=positions[None],
            attention_mask=torch.ones(1, 1, 1, 1, dtype=torch.bool, device=self.device),  # 4-D: none is built
            use_cache=False,
            sparring_pass=state,
        )
        if not state.stream:
            raise Unsupported("it does not hand extra arguments on to its layers")
        return output.last_hidden_state[0], torch.stack(state.stream, 1)


def _gated_layer(layer: nn.Module, index: int, fused: bool, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    state: _Pass | None = kwargs.get("sparring_pass")
    if state is None:
        return type(layer).forward(layer, hidden, *args, **kwargs)
    if index == state.boundary:
        if index and state.given is not None:
            hidden = state.given[None, :, 0]
        state.stream[:] = [hidden[0].detach()]
    if index not in state.layers:
        return hidden
    if not fused:
        state.layer = index
        return type(layer).forward(layer, hidden, *args, **kwargs)
    state.rotation = state.rotation or Rotation.of(*kwargs["position_embeddings"])
    output = _fused_layer(layer, index, hidden.squeeze(0), state)
    if state.record and index >= state.boundary:
        state.stream.append(output)
    return output[None]


def _fused_layer(layer: nn.Module, index: int, x: Tensor, state: _Pass) -> Tensor:
    rotation, attend, kept = state.rotation, partial(state.attend, index), {} if state.fused is None else state.fused
    assert rotation
    if state.given is not None and state.given.shape[1] > 1:
        trained = [weight for weight in layer.parameters() if weight.requires_grad]
        output = state.given[:, index - state.boundary + 1]
        return _Recomputed.apply(
            lambda x: FusedLayer(layer)(x, rotation, attend, gradient_only=True), output, x, *trained
        )
    if index not in kept:
        kept[index] = FusedLayer(layer)
    return kept[index](x, rotation, attend)


class _Recomputed(torch.autograd.Function):
    """Activation checkpointing of a layer whose output is known, so that it runs only in the backward pass."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[Tensor], Tensor], output: Tensor, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.run, ctx.weights = run, weights
        ctx.save_for_backward(x)
        return output.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            output = ctx.run(x)
        return None, None, *torch.autograd.grad(output, [x, *ctx.weights], grad)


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
