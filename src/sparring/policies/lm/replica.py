"""A language model's stand-in on the rollout thread of an asynchronous run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sparring.policies.base import Decision, Request
from sparring.policies.lm.acting import Actor
from sparring.policies.lm.policy import LanguageModel
from sparring.policies.lm.samplers.external import ExternalSampler


class Replica:
    """Plays as a policy in training does, and shares with it nothing that an update changes.

    It asks the policy's sampler, which gets the weights from the policy. In place of the local sampler it has a second
    model on the same frozen weights, which takes the trained ones between batches.

    Attributes:
        in_process: Whether it has that second model.
    """

    def __init__(self, policy: LanguageModel) -> None:
        self._policy, self.prompt_tokens = policy, policy.prompt_tokens
        self._second: LanguageModel | None = None
        self._offered: tuple[Mapping[str, Tensor], int] = {}, 0
        self.in_process = policy.samples_exactly
        if self.in_process:
            self._second = replace(policy)
            self._second.start_training(seed=0)  # so that it has the same adapter
        sampler = self._second.local_sampler if self._second else ExternalSampler(policy.sampler, policy.vocab_size)
        self._actor = Actor(policy.chat, sampler, versioned=True)

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        return self._policy.act_through(self._actor, requests)

    def offer(self, version: int) -> None:
        """On the training thread: the policy's present weights are synced, and have this version."""
        if self._second:
            self._offered = {name: weight.detach().clone() for name, weight in self._policy.weights().items()}, version

    @torch.no_grad()
    def refresh(self) -> None:
        """On the rollout thread, before a batch: take the newest weights, and drop all that older ones gave."""
        self._actor.forget()
        if self._second:
            weights, version = self._offered
            for name, weight in self._second.weights().items():
                weight.copy_(weights[name])
            self._second.set_sampler_weights(version)
            self._second.forget()
