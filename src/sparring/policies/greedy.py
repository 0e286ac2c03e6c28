from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sparring.policies.distribution import legal_moves
from sparring.policies.interface import Decision, Request, knows_probabilities


@dataclass(frozen=True)
class Greedy:
    """Another policy's likeliest move; for a language model that writes, its reply at temperature 0."""

    policy: Any

    def act(self, requests: Sequence[Request]) -> Sequence[Decision]:
        if knows_probabilities(self.policy) and not any(r.view.messages or r.view.actions is None for r in requests):
            chances = map(list, self.policy.probabilities(requests))
            return [Decision(legal_moves(r.view)[p.index(max(p))]) for r, p in zip(requests, chances, strict=True)]
        usual, self.policy.temperature = self.policy.temperature, 0.0
        try:
            return self.policy.act(requests)
        finally:
            self.policy.temperature = usual
