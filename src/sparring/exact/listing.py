"""What an enumerable game lists, once it is known to be a probability distribution."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

from sparring.errors import SparringError
from sparring.games import EnumerableGame, EnumerableState, Outcome
from sparring.games.descriptions import brief, located
from sparring.games.interface import is_finite

TOLERANCE = 1e-6  # of chances and rewards, which may have been through float32
_METHODS = ("to_act", "view", "successors", "key", "information_key")


class BrokenGame(SparringError):
    """The game says what can happen in it, and that is not true. No figure may be computed from it."""

    def __init__(self, slip: str, fix: str) -> None:
        super().__init__(slip, fix)
        self.slip, self.fix = slip, fix

    def __str__(self) -> str:
        return f"{self.slip} {self.fix}"


def checked_starts(game: EnumerableGame, listed: Iterable[Any]) -> Iterator[tuple[float, EnumerableState]]:
    for chance, state in _distribution(game, "starts", listed, "(probability, state)"):
        if missing := [name for name in _METHODS if not hasattr(state, name)]:
            raise BrokenGame(
                f"{located(game, 'starts')} gave a {type(state).__name__}, which has no method `{missing[0]}`.",
                f"A state that can be enumerated has {', '.join(_METHODS)}.",
            )
        yield chance, state


def successors_of(
    state: EnumerableState, moves: Mapping[str, str], agents: Sequence[str]
) -> Iterator[tuple[float, EnumerableState, Outcome]]:
    form = "(probability, state, outcome)"
    for chance, after, outcome in _distribution(state, "successors", state.successors(dict(moves)), form):
        if not isinstance(outcome, Outcome):
            slip = f"{located(state, 'successors')} gave {brief(outcome)} as an outcome."
            raise BrokenGame(slip, f"Give each as {form}, in that order.")
        for agent, reward in outcome.rewards.items():
            if agent not in agents or not is_finite(reward):
                slip = f"{located(state, 'successors')} paid {agent!r} {brief(reward)}."
                raise BrokenGame(slip, f"Pay finite numbers, to {', '.join(agents)}.")
        yield chance, after, outcome


def has_ended(state: EnumerableState, outcome: Outcome) -> bool:
    return outcome.terminated or outcome.truncated or not state.to_act()


def _distribution(owner: object, method: str, ways: Iterable[Any], form: str) -> Iterator[Any]:
    """One at a time, since the limit on states must be able to end a list that is too long to hold."""
    total, size = 0.0, form.count(",") + 1
    for way in ways:
        if not (isinstance(way, tuple | list) and len(way) == size and is_finite(way[0]) and way[0] >= 0):
            parts = way if isinstance(way, tuple | list) else [way]
            shown = ", ".join(f"{float(x):.4g}" if isinstance(x, Real) else f"a {type(x).__name__}" for x in parts)
            raise BrokenGame(
                f"{located(owner, method)} gave ({shown}).",
                f"Give each as {form}, in that order, with a probability from 0 to 1.",
            )
        total += float(way[0])
        yield way
    if abs(total - 1) > TOLERANCE:
        raise BrokenGame(
            f"The probabilities from {located(owner, method)} sum to {total:.7g}, not 1.",
            "List every way that luck can go, each with its own probability.",
        )
