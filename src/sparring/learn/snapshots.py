"""Earlier weights of the policy in training: the reference, and a stale sampler."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor

from sparring.policies.interface import Trainable


def snapshot(policy: Trainable) -> dict[str, Tensor]:
    return {name: weight.detach().clone() for name, weight in policy.weights().items()}


@contextmanager
def scoring_as(policy: Trainable, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Score on other weights for a while. The policy does not notice, so what it kept from sampling survives."""
    own = snapshot(policy)
    _assign(policy, weights)
    try:
        yield
    finally:
        _assign(policy, own)


@contextmanager
def playing_as(policy: Trainable, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Play on other weights for a while. No cached result crosses in or out."""
    with scoring_as(policy, weights), policy.learning():
        yield


def _assign(policy: Trainable, weights: Mapping[str, Tensor]) -> None:
    for name, weight in policy.weights().items():
        if name in weights:
            weight.data.copy_(weights[name])
        else:
            weight.data.zero_()  # it was added since, and started at 0
