"""The padded engine: padded rows through the model's own forward pass. It is the oracle and the fallback."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import inf
from typing import Any, Literal

import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sparring.policies.chat.renderer import Tokens
from sparring.policies.lm.engines.base import Context, Features, Sample, TokenSampler, attention_backends
from sparring.policies.lm.engines.linear import keep_logits_in_float32
from sparring.policies.lm.model import decoder_layers


def longest_stored(setting: bool | Literal["auto"], device: torch.device, token_budget: int) -> float:
    """The most tokens of a pass whose activations are all kept for the gradient.

    Only a single long sequence can pass the budget, and a GPU has little memory to spare for it.
    """
    if setting == "auto":
        return inf if device.type == "cpu" else token_budget
    return 0 if setting else inf


@contextmanager
def activation_checkpointing(model: nn.Module, *, wanted: bool) -> Iterator[None]:
    """Inside, each layer keeps only its input, and runs again in the backward pass.

    Transformers' own gradient checkpointing acts only in training mode, which would also turn dropout on.
    """
    layers = decoder_layers(model) if wanted and torch.is_grad_enabled() else ()
    forwards = {layer: layer.forward for layer in layers}
    for layer, forward in forwards.items():
        layer.forward = partial(checkpoint, forward, use_reentrant=False, preserve_rng_state=False)
    try:
        yield
    finally:
        for layer, forward in forwards.items():
            layer.forward = forward


class Padded:
    """The engine without prefix sharing. A pass of more than `longest_stored` tokens uses activation checkpointing."""

    def __init__(self, model: Any, token_budget: int, kv_budget: int, longest_stored: float) -> None:
        self.model, self.token_budget, self.kv_budget = model, token_budget, kv_budget
        self.longest_stored = longest_stored
        keep_logits_in_float32(model)

    def reset(self, *, learning: bool = False) -> None:
        """Nothing is kept."""

    def forward(self, contexts: Sequence[Context], *, sampling: bool = False) -> Iterator[Features]:
        for batch in _batches([len(context.tokens) for context in contexts], self.token_budget):
            yield self._forward([contexts[index] for index in batch])

    def generate(self, samples: Sequence[Sample], sampler: TokenSampler) -> None:
        for batch in _batches([len(s.prompt) + sampler.max_new_tokens for s in samples], self.kv_budget):
            self._generate([samples[index] for index in batch], sampler)

    def _forward(self, contexts: Sequence[Context]) -> Features:
        tokens, mask = self._pad([context.tokens for context in contexts], left=False)
        width = tokens.shape[1]
        rows = [range(i * width + len(c.prompt) - 1, i * width + len(c.tokens)) for i, c in enumerate(contexts)]
        recomputes = tokens.numel() > self.longest_stored
        with activation_checkpointing(self.model, wanted=recomputes), attention_backends(tokens.device):
            logits = self.model(input_ids=tokens, attention_mask=mask, use_cache=False).logits
        return Features(contexts, rows, logits.flatten(0, 1), None)

    def _generate(self, samples: Sequence[Sample], sampler: TokenSampler) -> None:
        end = min(sampler.ends)

        def draw(_: Tensor, logits: Tensor) -> Tensor:
            """Draw with our sampler, and leave Transformers' greedy search nothing else to pick."""
            if live := [row for row, sample in enumerate(samples) if not sample.finish_reason]:
                sampler.extend([samples[row] for row in live], logits[live])
            tokens = torch.tensor([[end if s.finish_reason else s.tokens[-1]] for s in samples], device=logits.device)
            return torch.full_like(logits, -torch.inf).scatter(1, tokens, 0.0)

        tokens, mask = self._pad([sample.prompt for sample in samples], left=True)
        # The model's own generation settings, such as a repetition penalty, would be applied before ours.
        own_settings = self.model.generation_config
        self.model.generation_config = transformers.GenerationConfig(
            max_new_tokens=sampler.max_new_tokens, eos_token_id=end, pad_token_id=end, do_sample=False, use_cache=True
        )
        try:
            with attention_backends(tokens.device):
                self.model.generate(input_ids=tokens, attention_mask=mask, logits_processor=[draw])
        finally:
            self.model.generation_config = own_settings

    def _pad(self, rows: Sequence[Tokens], *, left: bool) -> tuple[Tensor, Tensor]:
        """The mask comes from the lengths, never from the ids: the pad token is often the end token."""
        width = max(map(len, rows))
        tokens, mask = torch.zeros(2, len(rows), width, dtype=torch.long)
        for index, row in enumerate(rows):
            span = slice(width - len(row), None) if left else slice(len(row))
            tokens[index, span], mask[index, span] = torch.tensor(row), 1
        return tokens.to(self.model.device), mask.to(self.model.device)


def _batches(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Indices of rows of like length, as many as fit the budget with their padding, and at least one."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) + 1) * lengths[index] > budget:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch
