"""What a regressor is asked, and what it must offer."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from sparring.games import View
from sparring.games.base import Action

if TYPE_CHECKING:
    from torch import Tensor, nn


class Query(NamedTuple):
    """One agent and its view, or those of a team that move together, and the actions of the first so many of them.

    Without an action it asks for V, and with all of them for Q.
    """

    seats: tuple[tuple[str, View], ...]
    moves: tuple[Action, ...] = ()

    @classmethod
    def of(cls, agent: str, view: View, *actions: Action) -> "Query":
        return cls(((agent, view),), actions)

    def first(self, count: int) -> "Query":
        return Query(self.seats, self.moves[:count])


class Regressor(Protocol):
    """`places` is the most seats that a query can have."""

    def predict(self, queries: Sequence[Query], places: int) -> list[float]:
        """The largest of its heads. Before any training all are 0."""

    def inputs(self, queries: Sequence[Query], places: int, seed: int) -> "Tensor":
        """For training: what `module` takes. This makes the weights that they need, so play cannot change a run."""

    @property
    def module(self) -> "nn.Module | None":
        """From inputs to [heads, inputs]. None while it has no weights."""

    def save(self, folder: Path) -> None: ...
