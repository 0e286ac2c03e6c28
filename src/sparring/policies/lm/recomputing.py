"""Gradient checkpointing. Transformers' own acts only in training mode, which would also turn dropout on."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from math import inf
from typing import Literal

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sparring.policies.lm.model import decoder_layers


def longest_stored(setting: bool | Literal["auto"], device: torch.device, token_budget: int) -> float:
    """The most tokens of a pass whose activations are all kept for the gradient.

    Only a single long sequence can pass the budget, and a GPU has little memory to spare for it.
    """
    if setting == "auto":
        return inf if device.type == "cpu" else token_budget
    return 0 if setting else inf


@contextmanager
def recomputed(model: nn.Module, *, wanted: bool) -> Iterator[None]:
    """Inside, each layer keeps only its input, and runs again in the backward pass."""
    layers = decoder_layers(model) if wanted and torch.is_grad_enabled() else ()
    forwards = {layer: layer.forward for layer in layers}
    for layer, forward in forwards.items():
        layer.forward = partial(checkpoint, forward, use_reentrant=False, preserve_rng_state=False)
    try:
        yield
    finally:
        for layer, forward in forwards.items():
            layer.forward = forward
