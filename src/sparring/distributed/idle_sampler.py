"""Keeps all ranks but the first off a policy's vLLM servers. Each would write the weights, and have them loaded."""

from collections.abc import Mapping
from typing import Any

from sparring.core import registry
from sparring.distributed import ranks


class IdleSampler:
    """Stands for the servers on a rank that never plays, whose learner must still correct for them."""

    async def generate(self, prompt: Any, params: Any) -> Any:
        raise NotImplementedError("only the first rank samples")

    async def logprobs(self, prompt: Any, continuations: Any) -> Any:
        raise NotImplementedError("only the first rank samples")

    def set_weights(self, weights: Any, version: int) -> None:
        """Only the first rank syncs."""


def for_this_rank(spec: Any) -> Any:
    """A trained policy's spec."""
    if not (ranks.rank() and isinstance(spec, Mapping) and isinstance(spec.get("sampler"), str | Mapping)):
        return spec
    from sparring.policies.lm.samplers.vllm import VLLM  # needs torch

    return {**spec, "sampler": IdleSampler} if registry.parse("sampler", spec["sampler"])[0] is VLLM else spec
