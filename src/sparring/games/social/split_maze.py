"""The split maze: two agents who each see half of a maze must agree on every step."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from itertools import compress, product
from random import Random
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field, NonNegativeInt
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.games.base import Outcome, View
from sparring.games.social.talk import Talk, quoted

Cell = tuple[int, int]  # the row and the column
SIZE = 6
CELLS: list[Cell] = list(product(range(SIZE), range(SIZE)))
STEPS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
_WALLS = round(0.3 * len(CELLS))
_SHORTEST = range(7, 10)
_OPENER = "opener"

_WARNINGS = {f"wall {step}": step for step in STEPS}
_MARKED = re.compile(rf"\[\s*({'|'.join(STEPS)})\s*\]", re.IGNORECASE)
_WORDS = {"?": "unseen", "#": "wall", ".": "open"}
_HOW: dict[Talk, str] = {
    "menu": "On your turn propose a step, or warn of a wall beside you.",
    "free": "On your turn write to your partner. To propose a step, end with [up], [down], [left] or [right].",
    "none": "On your turn propose a step.",
}


class MazeMap(NamedTuple):
    """One maze. `hidden` has the cells that each of the two agents cannot see, and no cell is in both."""

    walls: Collection[Cell]
    start: Cell
    goal: Cell
    hidden: tuple[Collection[Cell], Collection[Cell]]


def make_maze(seed: int) -> MazeMap:
    rng = Random(seed)
    while True:
        goal, *cells = rng.sample(CELLS, len(CELLS))
        walls = frozenset(cells[:_WALLS])
        if starts := [cell for cell, distance in distances(goal, walls).items() if distance in _SHORTEST]:
            start = rng.choice(starts)
            cells.remove(start)
            rng.shuffle(cells)
            return MazeMap(walls, start, goal, (frozenset(cells[::2]), frozenset(cells[1::2])))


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


def navigator(view: View) -> str:
    """The scripted walker, which knows its own map and what its partner has told it.

    It heads for the goal as if unseen cells were open, and agrees to any step that it does not know to be a wall.
    In free text it first lists the walls that it sees.
    """
    row, column, *goal = (round(x * SIZE) for x in view.features[:4])
    flags = iter(view.features[4:])
    seen, unseen, doubted = (set(compress(CELLS, flags)) for _ in range(3))
    proposal, steps = next(compress(STEPS, flags), None), beside((row, column))
    told = {(int(r), int(c)) for r, c in re.findall(r"\((\d), (\d)\)", view.observation)}
    walls = seen | (unseen & (doubted | told))
    left = distances((goal[0], goal[1]), walls)
    best = min(steps, key=lambda step: (steps[step] in walls, left.get(steps[step], len(CELLS))))
    step = proposal if proposal and steps[proposal] not in walls else best
    if view.actions is None:
        news = ", ".join(map(str, sorted(seen - told)))
        return f"Walls, as (row, column) from 0: {news}." if news else f"[{step}]"
    warning = f"wall {proposal}"
    return warning if step != proposal and warning in view.actions else step


class MazeWalk:
    """One try at a maze, by two agents or by one that sees it all."""

    def __init__(self, maze: MazeMap, walkers: Sequence[str], talk: Talk, turns: int) -> None:
        self._maze, self._walkers, self._turns, self._paired = maze, walkers, turns, len(walkers) > 1
        self._talk: Talk = talk if self._paired else "none"
        self._cell, self._proposal, self._warning = maze.start, "", ""
        self._said: list[str] = []
        self._doubted: dict[str, set[Cell]] = {walker: set() for walker in walkers}  # what the partner objected to
        self.turn, self.crashed = 0, False

    @property
    def acting(self) -> str:
        return self._walkers[self.turn % len(self._walkers)]

    @property
    def success(self) -> bool:
        return self._cell == self._maze.goal

    @property
    def over(self) -> bool:
        return self.success or self.crashed or self.turn == self._turns

    def score(self) -> float:
        """The share of the shortest way that has been gained."""
        left = distances(self._maze.goal, self._maze.walls)
        return max(0.0, 1 - left[self._cell] / left[self._maze.start])

    def play(self, action: str) -> None:
        """A proposal stands for one turn. One that leads off the grid, or is not marked, is no proposal."""
        if self._talk == "free":
            self._said.append(quoted(self.acting, action))
            action = "".join(_MARKED.findall(action)[-1:]).lower()
        target = beside(self._cell).get(action)
        agreed = target and (action == self._proposal or not self._paired)
        # Where nobody can speak, the only way to object is to propose something else.
        objection = self._proposal if self._talk == "none" and not agreed else _WARNINGS.get(action)
        self._proposal, self._warning = action if target and not agreed else "", action if action in _WARNINGS else ""
        self.turn += 1
        if objection:
            self._doubted[self.acting].add(beside(self._cell)[objection])
        if target and agreed:
            self.crashed = target in self._maze.walls
            self._cell = self._cell if self.crashed else target

    def view(self, agent: str) -> View:
        maze, steps = self._maze, beside(self._cell)
        hidden = maze.hidden[self._walkers.index(agent)] if self._paired else ()
        marks = {cell: "?" if cell in hidden else "#" if cell in maze.walls else "." for cell in CELLS}
        doubted = self._doubted[agent].intersection(hidden)
        words = {cell: "objected to" if cell in doubted else _WORDS[marks[cell]] for cell in steps.values()}
        down, right = (to - at for to, at in zip(maze.goal, self._cell, strict=True))
        lines = [
            *self._said,
            f"The goal is {abs(down)} {'up' if down < 0 else 'down'} and {abs(right)} "
            f"{'left' if right < 0 else 'right'} from you. "
            f"Beside you: {', '.join(f'{step} {words[cell]}' for step, cell in steps.items())}.",
        ]
        proposal, warning = (self._proposal, self._warning) if agent == self.acting else ("", "")
        if proposal:
            lines.append(f"Your partner proposes {proposal}.")
        if warning:
            lines.append(quoted("Your partner", warning))
        warnings = [name for name, step in _WARNINGS.items() if step in steps and self._talk == "menu"]
        return View(
            observation="\n".join(lines),
            actions=None if self._talk == "free" else [*steps, *warnings],
            rules=self._rules(agent, marks),
            features=[
                *(x / SIZE for x in (*self._cell, *maze.goal)),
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


@dataclass(frozen=True, config=STRICT)
class SplitMaze:
    """Two agents, who each see half of a maze, must agree on every step.

    After "The Collaboration Gap", arXiv:2511.02687. Explicit steps and the score are our own.

    Attributes:
        walk: `solo`: one agent sees the whole maze. `both`: after the pair, the first agent walks the same maze
            alone and unpaid, which gives the `collaboration_gap`.
        turns: For the pair. A step takes two, so a lone agent gets half as many.
        maze_seed: Every episode has the one maze that this gives.
        relay: The non-player agent `opener` takes so many of the first agent's turns, and then hands over to it.
        opener: That agent's policy, such as a stronger model.
    """

    recorded_if_set: ClassVar[tuple[str, ...]] = ("relay", "opener")

    name = "split-maze"
    scoring = "team"
    bots: ClassVar[dict[str, Any]] = {"navigator": navigator}
    walk: Literal["pair", "solo", "both"] = "pair"
    talk: Talk = "menu"
    turns: Annotated[int, Field(ge=2)] = 50
    maze_seed: int | None = None
    relay: NonNegativeInt = 0
    opener: Any = "bot:navigator"

    def __post_init__(self) -> None:
        if not self.relay and self.opener != SplitMaze.opener:
            raise ValueError("the `opener` plays only in a relay, so set `relay` to its number of turns")
        if self.relay and self.walk == "solo":
            raise ValueError("a relay opens the walk of a pair, so set walk=pair or walk=both")
        if 2 * self.relay >= self.turns:
            raise ValueError(f"a relay of {self.relay} would leave the first agent none of the {self.turns} turns")

    @property
    def walkers(self) -> Sequence[str]:
        return ("player_0",) if self.walk == "solo" else ("player_0", "player_1")

    @property
    def cast(self) -> dict[str, Any]:
        return {_OPENER: self.opener} if self.relay else {}

    @property
    def agents(self) -> Sequence[str]:
        return (*self.walkers, *self.cast)

    def start(self, seed: int) -> "SplitMazeState":
        return SplitMazeState(self, make_maze(seed if self.maze_seed is None else self.maze_seed))


class SplitMazeState:
    """One walk, or the pair's and then the solo one."""

    def __init__(self, game: SplitMaze, maze: MazeMap) -> None:
        pair = MazeWalk(maze, game.walkers, game.talk, game.turns)
        solo = MazeWalk(maze, game.walkers[:1], "none", game.turns // 2)
        self._agents, self._walks = game.agents, {"pair": [pair], "solo": [solo], "both": [pair, solo]}[game.walk]
        self._scores: list[float] = []  # of the walks that are over
        self._handover, self._opened = 2 * game.relay, 0.0  # the turn, and the score up to there

    def to_act(self) -> Sequence[str]:
        done = len(self._scores)
        if not done and self._opening and self._walks[0].acting == self._agents[0]:
            return [_OPENER]
        return [self._walks[done].acting] if done < len(self._walks) else []

    def view(self, agent: str) -> View:
        if agent == _OPENER:
            return self._walks[0].view(self._agents[0])
        alone = self._scores and agent == self._agents[0]
        return self._walks[-1 if alone else 0].view(agent)

    def step(self, actions: Mapping[str, str]) -> Outcome:
        walk, [acting], opening = self._walks[len(self._scores)], self.to_act(), self._opening
        walk.play(actions[acting])
        if opening:
            self._opened = walk.score()
        return self._end([walk.score()]) if walk.over else Outcome()

    def forfeit(self, agents: Collection[str]) -> Outcome:
        return self._end([0.0] * (len(self._walks) - len(self._scores)))

    @property
    def _opening(self) -> bool:
        return not self._scores and self._walks[0].turn < self._handover

    def _end(self, scores: list[float]) -> Outcome:
        first, rewards = self._walks[0], {} if self._scores else dict.fromkeys(self._agents, scores[0])
        self._scores += scores
        metrics: dict[str, float] = {"success": first.success, "crashed": first.crashed, "turns": first.turn}
        if self._handover:
            metrics["handover_score"] = self._opened
        if len(self._scores) == 2:
            metrics |= {"solo_score": self._scores[1], "collaboration_gap": self._scores[1] - self._scores[0]}
        return Outcome(rewards=rewards, terminated=not self.to_act(), metrics=metrics)
