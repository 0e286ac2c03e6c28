"""How many tokens an engine takes at once: fixed on a CPU, and from the free memory on a GPU."""

from typing import Any, NamedTuple

import torch

from sparring.policies.lm.model import decoder_layers, frozen_depth

_MB = 2**20
_OPTIMISER_BYTES = 12  # for a trained weight: its gradient and Adam's two moments, in float32


class Budgets(NamedTuple):
    """The policy's settings of these names."""

    token_budget: int
    kv_budget: int
    trunk_cache_mb: float


ON_A_CPU = Budgets(512, 16_384, 1024.0)  # fixed, as they shape the batches, and with them a run's rounding


def automatic(network: Any, *, checkpointing: bool) -> Budgets:
    """On a GPU, from the memory that is free now."""
    if network.device.type != "cuda":
        return ON_A_CPU
    held = torch.cuda.memory_reserved(network.device) - torch.cuda.memory_allocated(network.device)
    return within(torch.cuda.mem_get_info(network.device)[0] + held, network, checkpointing=checkpointing)


def within(free: int, network: Any, *, checkpointing: bool) -> Budgets:
    """Of what the optimiser leaves of `free` bytes: a half for a pass, a quarter for generation, an eighth for caches.

    Each is rounded down to a power of 2, so that it seldom changes from one start to the next.
    """
    trained = [weight for weight in network.parameters() if weight.requires_grad]
    free -= _OPTIMISER_BYTES * sum((x.to_local() if hasattr(x, "to_local") else x).numel() for x in trained)  # a shard
    tokens = free // 2 // activation_bytes(network, checkpointing=checkpointing)
    cached = free // 4 // (2 * kv_bytes(network))  # decoding holds a second copy
    return Budgets(_rounded(tokens, 128, 16_384), _rounded(cached, 1024, 2**20), _rounded(free // 8 // _MB, 1, 2**16))


def activation_bytes(network: Any, *, checkpointing: bool) -> int:
    """About what a pass keeps of each token for the gradient, with the padded engine's logits."""
    config, layers = network.config.get_text_config(), decoder_layers(network)
    width = config.hidden_size
    layer = 12 * width + 5 * (getattr(config, "intermediate_size", None) or 4 * width)
    trained = len(layers) - frozen_depth(network, layers)
    numbers = trained * width + layer if checkpointing else trained * layer
    return numbers * network.dtype.itemsize + 8 * config.vocab_size


def kv_bytes(network: Any) -> int:
    """Of each token, in all layers."""
    config = network.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    shared_heads = getattr(config, "num_key_value_heads", None) or heads
    return 2 * len(decoder_layers(network)) * shared_heads * size * network.dtype.itemsize


def is_out_of_memory(error: Exception) -> bool:
    """PyTorch has no class for it on a CPU."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)


def _rounded(number: int, least: int, most: int) -> int:
    return 1 << min(max(number, least), most).bit_length() - 1
