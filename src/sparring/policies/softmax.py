"""The softmax over actions or tokens, shared by sampling and training so that the two cannot differ."""

import torch
from torch import Tensor


def log_distribution(logits: Tensor, temperature: float) -> Tensor:
    """Log-probabilities along the last axis. A logit of -inf is an action that cannot be taken."""
    if logits.dtype != torch.float64:
        logits = logits.float()
    if temperature == 0:
        return torch.full_like(logits, -torch.inf).scatter(-1, logits.argmax(-1, keepdim=True), 0.0)
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def logprob_and_entropy(log_probs: Tensor, chosen: Tensor, *, entropy: bool = True) -> Tensor:
    """[2, rows]: each row's log-probability of its chosen column, and its entropy (0 unless asked for)."""
    logprob = log_probs.gather(-1, chosen[:, None])[:, 0]
    if not entropy:
        return torch.stack([logprob, torch.zeros_like(logprob)])
    finite = log_probs.clamp(min=-1e4)  # or an impossible action would add 0 * -inf
    return torch.stack([logprob, -(finite.exp() * finite).sum(-1)])


def logprob_and_value(logits: Tensor, temperature: float, chosen: Tensor) -> Tensor:
    """[2, rows]: each row's log-probability of its chosen column, and the logsumexp of logits / temperature."""
    logits = (logits if logits.dtype == torch.float64 else logits.float()) / temperature
    value = logits.logsumexp(-1)
    return torch.stack([logits.gather(-1, chosen[:, None])[:, 0] - value, value])
