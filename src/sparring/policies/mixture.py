"""A mixed strategy over whole policies."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, validate_call

from sparring.core.errors import SparringError
from sparring.core.seeding import pick
from sparring.policies.base import Decision, PolicyInfo, Request, forget
from sparring.policies.dispatch import decide
from sparring.policies.loading import describe_policy, load_policy

_Weights = list[Annotated[float, Field(ge=0, allow_inf_nan=False)]]


class Mixture:
    """Draws one of several policies for each agent and episode, as in mixture(policies=[cfr, random], weights=[3, 1]).

    Args:
        weights: One for each policy, or such a list for each agent. By default they are equal.
    """

    @validate_call
    def __init__(
        self, policies: list[Any], *, weights: _Weights | dict[str, _Weights] | None = None, game: Any = None
    ) -> None:
        self._weights = [1.0] * len(policies) if weights is None else weights
        for row in self._weights.values() if isinstance(self._weights, dict) else [self._weights]:
            if len(row) != len(policies) or not any(row):
                raise SparringError(
                    f"A mixture of {len(policies)} policies needs as many weights, and one above 0. It got {row}."
                )
        self._specs, self._policies = policies, [load_policy(spec, game) for spec in policies]

    @property
    def batch_invariant(self) -> bool:
        return not any(PolicyInfo(policy).needs_fixed_batches for policy in self._policies)

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        """An agent's memory holds which policy it drew, and that policy's own memory."""
        drawn = [request.memory or (self._draw(request), None) for request in requests]
        inner = [replace(request, memory=memory) for request, (_, memory) in zip(requests, drawn, strict=True)]
        decisions = decide([self._policies[index] for index, _ in drawn], inner)
        return [replace(x, memory=(index, x.memory)) for x, (index, _) in zip(decisions, drawn, strict=True)]

    def forget(self) -> None:
        for policy in self._policies:
            forget(policy)

    def as_table(self) -> dict[str, Any]:
        return {"policies": list(map(describe_policy, self._policies, self._specs)), "weights": self._weights}

    def _draw(self, request: Request) -> int:
        weights = self._weights.get(request.agent) if isinstance(self._weights, dict) else self._weights
        if weights is None:
            raise SparringError(f"This mixture has no weights for {request.agent}. Give that agent another policy.")
        return pick(weights, request.seed, "mixture")
