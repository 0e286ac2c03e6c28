"""The base of the rrps policies: it wraps a stateful bot, its `Mind`, so that an episode can still be branched."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from sparring.core.errors import SparringError
from sparring.games.matrix.rrps import ACTIONS, Throw, latest_throw
from sparring.policies.base import Decision, Request

Cue = tuple[Throw | None, int]  # the throw before this one, and the seed of this one


class Mind(Protocol):
    """A stateful bot for one or more episodes."""

    def __call__(self, cues: Sequence[Cue], /) -> Sequence[int]:
        """The next action in each of some episodes that go in step. Each depends on that episode's cues alone."""


class Player(ABC):
    """A policy that is given by its mind.

    Attributes:
        together: The most episodes that share a mind. Those that fall out of step are replayed in a new one, so
            sharing pays only for a mind that works on arrays.
    """

    together = 1

    @abstractmethod
    def mind(self, episodes: int) -> Mind:
        """One that has seen no throw."""

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        decisions: dict[int, Decision] = {}
        for indices in self._in_step(requests):
            cues = [_cue(requests[index]) for index in indices]
            history = self._history([requests[index].memory for index in indices])
            for row, (index, action) in enumerate(zip(indices, history.add(cues), strict=True)):
                decisions[index] = Decision(ACTIONS[action], memory=_Bookmark(history, len(history.cues), row))
        return [decisions[index] for index in range(len(requests))]

    def _in_step(self, requests: Sequence[Request]) -> Iterator[list[int]]:
        """The requests' indices, in groups that can share a mind."""
        groups: dict[object, list[int]] = {}
        for index, request in enumerate(requests):
            mark = request.memory
            groups.setdefault((mark.history, mark.throws) if mark else None, []).append(index)
        for indices in groups.values():
            for first in range(0, len(indices), self.together):
                yield indices[first : first + self.together]

    def _history(self, marks: Sequence["_Bookmark | None"]) -> "_History":
        """The one that these episodes left, unless it has gone on without them, as it has in a branch."""
        if marks[0] is None:
            return _History(self.mind(len(marks)))
        history, throws, _ = marks[0]
        rows = [mark.row for mark in marks if mark]
        if throws == len(history.cues) and rows == list(range(len(history.cues[0]))):
            return history
        again = _History(self.mind(len(rows)))
        for cues in history.cues[:throws]:
            again.add([cues[row] for row in rows])
        return again


class _History:
    """A mind and all cues that it was given. OpenSpiel's bots cannot be copied, but they can be replayed."""

    def __init__(self, mind: Mind) -> None:
        self._mind = mind
        self.cues: list[Sequence[Cue]] = []

    def add(self, cues: Sequence[Cue]) -> Sequence[int]:
        self.cues.append(cues)
        return self._mind(cues)


class _Bookmark(NamedTuple):
    history: _History
    throws: int
    row: int


def _cue(request: Request) -> Cue:
    throw = latest_throw(request.view.observation)
    if (throw is None) != (request.memory is None):
        raise SparringError("This policy must see every throw: give each request the memory of the decision before it.")
    return throw, request.seed
