"""A small maze: a sparse reward, and states that come round again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.core.seeding import pick
from sparring.games.base import AGENT, Outcome, View
from sparring.games.classic.solo import SoloState

_MAP = ("S..S", ".#..", "S#E#", "..##")  # S: a start, E: the exit, #: a wall
_CELLS = {(row, column): mark for row, line in enumerate(_MAP) for column, mark in enumerate(line) if mark != "#"}
_STARTS = [cell for cell, mark in _CELLS.items() if mark == "S"]
_DIRECTIONS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
_Position = tuple[tuple[int, int], int]  # the cell, and the actions that are left


@dataclass(frozen=True, config=STRICT)
class Maze:
    """Find the exit of a 4 by 4 maze, from one of three starts. Only the exit pays.

    Attributes:
        turns: The episode is lost after this many actions. The observation is the bare cell, and does not count them.
    """

    name = "maze"
    agents = (AGENT,)
    turns: PositiveInt = 12

    @property
    def bots(self) -> dict[str, Callable[[View], str]]:
        return {"solver": lambda view: next(action for c, action in _way_out().items() if _say(c) == view.observation)}

    def start(self, seed: int) -> SoloState:
        return SoloState(self, (_STARTS[pick([1] * len(_STARTS), seed)], self.turns), seed)

    def starts(self) -> Iterator[tuple[float, SoloState]]:
        return ((1 / len(_STARTS), SoloState(self, (cell, self.turns))) for cell in _STARTS)

    def view(self, position: _Position) -> View:
        rules = (
            "You are in a maze of 4 rows and 4 columns, counted from 0 at the top left. Walls block some moves. "
            f"You win if you reach the exit, in row 2 and column 2, within {self.turns} moves."
        )
        cell, _ = position
        return View(observation=_say(cell), actions=[*_exits(cell)], rules=rules)

    def outcomes(self, position: _Position, action: str) -> Sequence[tuple[float, _Position, Outcome]]:
        cell, left = position
        cell, left = _exits(cell)[action], left - 1
        found = _CELLS[cell] == "E"
        return [(1.0, (cell, left), Outcome(rewards={AGENT: float(found)}, terminated=found or not left))]


def _say(cell: tuple[int, int]) -> str:
    return f"You are in row {cell[0]}, column {cell[1]}."


@cache
def _way_out() -> dict[tuple[int, int], str]:
    """For each cell, the first action of a shortest way to the exit."""
    way, reached = {}, [cell for cell, mark in _CELLS.items() if mark == "E"]
    for near in reached:  # it grows, nearest cells first
        for cell in _exits(near).values():
            if cell not in reached:
                way[cell] = next(action for action, other in _exits(cell).items() if other == near)
                reached.append(cell)
    return way


def _exits(cell: tuple[int, int]) -> Mapping[str, tuple[int, int]]:
    beside = {action: (cell[0] + down, cell[1] + right) for action, (down, right) in _DIRECTIONS.items()}
    return {action: other for action, other in beside.items() if other in _CELLS}
