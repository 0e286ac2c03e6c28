"""From a mind that changes with each throw to a policy whose memory can be used twice."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from sparring.core.errors import SparringError
from sparring.games.matrix.rrps import MOVES, Throw, latest_throw
from sparring.policies.base import Decision, Request

Cue = tuple[Throw | None, int]  # the throw before this one, and the seed of this one


class Mind(Protocol):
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
        for places in self._in_step(requests):
            cues = [_cue(requests[place]) for place in places]
            diary = self._diary([requests[place].memory for place in places])
            for row, (place, action) in enumerate(zip(places, diary.add(cues), strict=True)):
                decisions[place] = Decision(MOVES[action], memory=_Bookmark(diary, len(diary.cues), row))
        return [decisions[place] for place in range(len(requests))]

    def _in_step(self, requests: Sequence[Request]) -> Iterator[list[int]]:
        groups: dict[object, list[int]] = {}
        for place, request in enumerate(requests):
            groups.setdefault(request.memory and request.memory[:2], []).append(place)
        for places in groups.values():
            for first in range(0, len(places), self.together):
                yield places[first : first + self.together]

    def _diary(self, marks: Sequence["_Bookmark | None"]) -> "_Diary":
        """The one that these episodes left, unless it has gone on without them, as it has in a branch."""
        if marks[0] is None:
            return _Diary(self.mind(len(marks)))
        diary, throws, _ = marks[0]
        rows = [mark.row for mark in marks if mark]
        if throws == len(diary.cues) and rows == list(range(len(diary.cues[0]))):
            return diary
        again = _Diary(self.mind(len(rows)))
        for cues in diary.cues[:throws]:
            again.add([cues[row] for row in rows])
        return again


class _Diary:
    """A mind and all that it was told. OpenSpiel's bots cannot be copied, but they can be told the same again."""

    def __init__(self, mind: Mind) -> None:
        self._mind = mind
        self.cues: list[Sequence[Cue]] = []

    def add(self, cues: Sequence[Cue]) -> Sequence[int]:
        self.cues.append(cues)
        return self._mind(cues)


class _Bookmark(NamedTuple):
    diary: _Diary
    throws: int
    row: int


def _cue(request: Request) -> Cue:
    throw = latest_throw(request.view.observation)
    if (throw is None) != (request.memory is None):
        raise SparringError("This policy must see every throw: give each request the memory of the decision before it.")
    return throw, request.seed
