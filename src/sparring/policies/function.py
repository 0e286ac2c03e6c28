from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sparring.errors import Outage, SparringError, cause_of
from sparring.games import View
from sparring.policies.interface import Decision, Policy, Request
from sparring.user_code import is_ours


@dataclass(frozen=True)
class FunctionPolicy:
    """A plain function from one view to a move."""

    function: Callable[[View], Any]

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        return [self._decide(request.view) for request in requests]

    def probabilities(self, requests: Sequence[Request]) -> list[list[float]] | None:
        """Known only if the function says that it is `pure`: the same view always gets the same move."""
        if not getattr(self.function, "pure", False):
            return None
        moves = [self.function(request.view) for request in requests]
        return [[float(x == move) for x in r.view.actions or ()] for r, move in zip(requests, moves, strict=True)]

    def _decide(self, view: View) -> Decision:
        try:
            return Decision(self.function(view))
        except Outage as outage:
            return Decision(None, error=cause_of(outage))


def is_users(policy: Policy) -> bool:
    return not is_ours(policy.function if isinstance(policy, FunctionPolicy) else policy)


def as_policy(player: Any, spec: Any) -> Policy:
    if hasattr(player, "act"):
        return player
    if callable(player):
        return FunctionPolicy(player)
    raise SparringError(f"{spec!s:.80} is not a policy: a policy has `act(requests)`, or is a function of a view.")
