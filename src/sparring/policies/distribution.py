"""Policies that are given by their action probabilities, and sampling from those."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from math import log
from typing import Any, NamedTuple

from sparring.core.errors import SparringError, listed
from sparring.core.seeding import pick
from sparring.games import View
from sparring.policies.base import Decision, Request


class NeedsActions(SparringError):
    """The game asks for free text, which this policy cannot write."""


class Menu(NamedTuple):
    """The action distribution of one view, with a ready `Decision` for each action."""

    probabilities: Sequence[float]
    decisions: Sequence[Decision]

    def draw(self, seed: int, prefix: Sequence[int] = ()) -> Decision:
        chances = self.probabilities
        if prefix:
            fits = [[*d.columns.get("tokens", prefix)[: len(prefix)]] == [*prefix] for d in self.decisions]
            chances = [chance * fit for chance, fit in zip(chances, fits, strict=True)]
        return self.decisions[pick(chances, seed)]


def menu_of(chances: Sequence[float], view: View) -> Menu:
    legal = legal_actions(view)
    entropy = -sum(chance * log(chance) for chance in chances if chance)
    columns = [{"legal": legal, "logprob": log(p) if p else None, "entropy": entropy} for p in chances]
    return Menu(chances, [Decision(action, columns=c) for action, c in zip(legal, columns, strict=True)])


class Distribution(ABC):
    """A policy that is given by its probabilities."""

    batch_invariant = True

    @abstractmethod
    def distribution(self, agent: str, view: View) -> Sequence[float]: ...

    def probabilities(self, requests: Sequence[Request]) -> list[Sequence[float]]:
        return [self.distribution(request.agent, request.view) for request in requests]

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        keys = [(request.agent, request.view) for request in requests]
        menus = {key: menu_of(self.distribution(*key), key[1]) for key in dict.fromkeys(keys)}
        return [menus[key].draw(request.seed) for key, request in zip(keys, requests, strict=True)]


class Stated(Distribution):
    """A stochastic bot of a game: `chances(agent, view)` has one for each legal action."""

    def __init__(self, chances: Callable[[str, View], Sequence[float]]) -> None:
        self._chances = chances

    def distribution(self, agent: str, view: View) -> Sequence[float]:
        return self._chances(agent, view)


def legal_actions(view: View) -> Sequence[str]:
    if not view.actions:
        raise NeedsActions(
            "This game lists no actions to choose from, so it needs a policy that writes, such as hf:NAME."
        )
    return view.actions


def shown_action(row: Mapping[str, Any], legal: Sequence[str] | None) -> str | None:
    """The action in a row of data, which has to be legal. Only an invalid row may have none."""
    action = row.get("action")
    if action is None and not row.get("invalid"):
        raise SparringError("has no action. Fill it in, or name its column with --column action=NAME.")
    if action is None or legal is None or str(action) in legal:
        return None if action is None else str(action)
    name = str(action).strip().removesuffix(".0" if isinstance(action, float) else "")  # as a frame may hold 1
    for known in legal:
        if known.strip() == name:
            return known
    if row.get("invalid"):
        return None
    raise SparringError(f"has the action {action!r}. The legal actions there are {listed(legal, 12)}.")
