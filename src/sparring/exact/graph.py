"""The verified graph of a game, on which policies are evaluated exactly."""

from collections.abc import Mapping, Sequence
from math import fsum
from typing import Any

import numpy as np

from sparring.core.errors import SparringError
from sparring.exact import verification
from sparring.exact.enumeration import MAX_STATES, ROOT, BrokenGame, Enumeration, NotEnumerable, crashes_blamed_on
from sparring.games import View
from sparring.policies import Policy, Request
from sparring.policies.base import knows_probabilities
from sparring.policies.tabular import Strategy
from sparring.tables.table import Floats

__all__ = ["MAX_STATES", "ROOT", "BrokenGame", "GameGraph", "NotEnumerable"]


class GameGraph(Enumeration):
    """An enumerated game. One whose class is not ours is verified, and a bug in it raises `BrokenGame`.

    Args:
        raised_by: How the user raises `max_states`.
        best_responses: Whether any will be taken. Only they need perfect recall.
    """

    def __init__(
        self, game: Any, max_states: int = MAX_STATES, raised_by: str = "--max-states", *, best_responses: bool = True
    ) -> None:
        super().__init__(game, max_states, raised_by)
        with crashes_blamed_on(self.name):
            if not self.trusted:
                verification.verify_merges(game, self)
                verification.verify_play(game, self)
                verification.verify_information_keys(self, best_responses=best_responses)
            elif best_responses and verification.forgetful_situation(self) is not None:
                raise NotEnumerable(f"{self.name} has no exact best response: its players forget what they have seen.")

    def profile(self, policies: Mapping[str, Policy]) -> Floats:
        """[choices]: the probability of each. A policy is asked once about each distinct view."""
        known: dict[tuple[str, View], Sequence[float]] = {}
        for agent, policy in policies.items():
            views = list(dict.fromkeys(view for other, view in self.situations if other == agent))
            rows = probabilities_of(policy, [Request(view=view, agent=agent) for view in views], agent)
            known |= {(agent, view): row for view, row in zip(views, rows, strict=True)}
        return np.concatenate([[1.0], *(known[situation] for situation in self.situations)])

    def strategy(self, profile: Floats) -> Strategy:
        """A profile in the form of a table file."""
        strategy: Strategy = {agent: {} for agent in self.agents}
        for (agent, view), first in zip(self.situations, self.first_choice, strict=True):
            strategy[agent][view.observation] = {a: float(profile[first + i]) for i, a in enumerate(view.actions or ())}
        return strategy


def probabilities_of(policy: Policy, requests: Sequence[Request], who: str) -> Sequence[Sequence[float]]:
    """Each request's probabilities, checked."""
    if not knows_probabilities(policy):
        raise SparringError(
            f"The policy for {who} does not know its own probabilities, so it has no exact value. "
            "Tables, cfr, random and language models in choose mode do; use `play` for the others."
        )
    rows = policy.probabilities(requests)
    for request, row in zip(requests, rows, strict=True):
        if len(row) != len(request.view.actions or ()) or min(row) < 0 or not abs(fsum(row) - 1) < 1e-5:
            raise SparringError(f"{request.agent} at {request.view.observation!r} has the probabilities {list(row)}.")
    return rows
