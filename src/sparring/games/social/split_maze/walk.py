"""One try at a maze, by two agents or by one that sees it all."""

import re
from collections.abc import Sequence

from sparring.games.interface import View
from sparring.games.social.split_maze.grid import CELLS, SIZE, STEPS, Cell, Maze, beside, distances
from sparring.games.social.talk import Talk, quoted

_WARNINGS = {f"wall {step}": step for step in STEPS}
_MARKED = re.compile(rf"\[\s*({'|'.join(STEPS)})\s*\]", re.IGNORECASE)
_WORDS = {"?": "unseen", "#": "wall", ".": "open"}
_HOW: dict[Talk, str] = {
    "menu": "On your turn propose a step, or warn of a wall beside you.",
    "free": "On your turn write to your partner. To propose a step, end with [up], [down], [left] or [right].",
    "none": "On your turn propose a step.",
}


class Walk:
    def __init__(self, maze: Maze, walkers: Sequence[str], talk: Talk, turns: int) -> None:
        self._maze, self._walkers, self._turns, self._paired = maze, walkers, turns, len(walkers) > 1
        self._talk: Talk = talk if self._paired else "none"
        self._place, self._proposal, self._warning = maze.start, "", ""
        self._said: list[str] = []
        self._doubted: dict[str, set[Cell]] = {walker: set() for walker in walkers}  # what the partner objected to
        self.turn, self.crashed = 0, False

    @property
    def mover(self) -> str:
        return self._walkers[self.turn % len(self._walkers)]

    @property
    def success(self) -> bool:
        return self._place == self._maze.goal

    @property
    def over(self) -> bool:
        return self.success or self.crashed or self.turn == self._turns

    def score(self) -> float:
        """The share of the shortest way that has been gained."""
        left = distances(self._maze.goal, self._maze.walls)
        return max(0.0, 1 - left[self._place] / left[self._maze.start])

    def play(self, move: str) -> None:
        """A proposal stands for one turn. One that leads off the grid, or is not marked, is no proposal."""
        if self._talk == "free":
            self._said.append(quoted(self.mover, move))
            move = "".join(_MARKED.findall(move)[-1:]).lower()
        target = beside(self._place).get(move)
        agreed = target and (move == self._proposal or not self._paired)
        # Where nobody can speak, the only way to object is to propose something else.
        objection = self._proposal if self._talk == "none" and not agreed else _WARNINGS.get(move)
        self._proposal, self._warning = move if target and not agreed else "", move if move in _WARNINGS else ""
        self.turn += 1
        if objection:
            self._doubted[self.mover].add(beside(self._place)[objection])
        if target and agreed:
            self.crashed = target in self._maze.walls
            self._place = self._place if self.crashed else target

    def view(self, agent: str) -> View:
        maze, steps = self._maze, beside(self._place)
        hidden = maze.hidden[self._walkers.index(agent)] if self._paired else ()
        marks = {cell: "?" if cell in hidden else "#" if cell in maze.walls else "." for cell in CELLS}
        doubted = self._doubted[agent].intersection(hidden)
        words = {cell: "objected to" if cell in doubted else _WORDS[marks[cell]] for cell in steps.values()}
        down, right = (to - at for to, at in zip(maze.goal, self._place, strict=True))
        lines = [
            *self._said,
            f"The goal is {abs(down)} {'up' if down < 0 else 'down'} and {abs(right)} "
            f"{'left' if right < 0 else 'right'} from you. "
            f"Beside you: {', '.join(f'{step} {words[cell]}' for step, cell in steps.items())}.",
        ]
        proposal, warning = (self._proposal, self._warning) if agent == self.mover else ("", "")
        lines += [f"Your partner proposes {proposal}."] if proposal else []
        lines += [quoted("Your partner", warning)] if warning else []
        warnings = [name for name, step in _WARNINGS.items() if step in steps and self._talk == "menu"]
        return View(
            observation="\n".join(lines),
            actions=None if self._talk == "free" else [*steps, *warnings],
            rules=self._rules(agent, marks),
            features=[
                *(x / SIZE for x in (*self._place, *maze.goal)),
                *(marks[cell] == mark for mark in "#?" for cell in CELLS),
                *(cell in doubted for cell in CELLS),
                *(step == proposal for step in STEPS),
                *(name == warning for name in _WARNINGS),
                self.turn / self._turns,
            ],
        )

    def _rules(self, agent: str, marks: dict[Cell, str]) -> str:
        marks = marks | {self._maze.start: "S", self._maze.goal: "G"}
        rows = "\n".join(" ".join(marks[row, column] for column in range(SIZE)) for row in range(SIZE))
        together = (
            "You walk with a partner, who sees the cells marked ?, but not all that you see. You take turns, and a "
            f"step is made when one proposes it and the other then proposes the same. {_HOW[self._talk]} "
        )
        return (
            f"Walk from S to G within {self._turns} turns. A step into a wall, marked #, ends the walk. The closer "
            f"you end to G, the more you earn. {together if self._paired else ''}"
            f"{f'You are {agent}. ' if self._talk == 'free' else ''}Your map:\n{rows}\n"
        )
