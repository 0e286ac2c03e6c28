"""Mazes, and the ways through them."""

from collections.abc import Collection, Mapping
from functools import cache
from itertools import product
from random import Random
from typing import NamedTuple

Cell = tuple[int, int]  # the row and the column
SIZE = 6
CELLS: list[Cell] = list(product(range(SIZE), range(SIZE)))
STEPS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
_WALLS = round(0.3 * len(CELLS))
_SHORTEST = range(7, 10)


class Maze(NamedTuple):
    """`hidden` has the cells that each of the two agents cannot see. No cell is in both."""

    walls: Collection[Cell]
    start: Cell
    goal: Cell
    hidden: tuple[Collection[Cell], Collection[Cell]]


def make_maze(seed: int) -> Maze:
    chance = Random(seed)
    while True:
        goal, *cells = chance.sample(CELLS, len(CELLS))
        walls = frozenset(cells[:_WALLS])
        if starts := [cell for cell, distance in distances(goal, walls).items() if distance in _SHORTEST]:
            cells.remove(start := chance.choice(starts))
            chance.shuffle(cells)
            return Maze(walls, start, goal, (frozenset(cells[::2]), frozenset(cells[1::2])))


@cache
def beside(cell: Cell) -> Mapping[str, Cell]:
    """Where each step leads that stays on the grid."""
    reached = {step: (cell[0] + down, cell[1] + right) for step, (down, right) in STEPS.items()}
    return {step: other for step, other in reached.items() if other in CELLS}


def distances(goal: Cell, walls: Collection[Cell]) -> dict[Cell, int]:
    """For each cell from which the goal can be reached."""
    found, frontier = {goal: 0}, [goal]
    for cell in frontier:
        for other in beside(cell).values():
            if other not in found and other not in walls:
                found[other] = found[cell] + 1
                frontier.append(other)
    return found
