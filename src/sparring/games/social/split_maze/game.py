from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from pydantic.dataclasses import dataclass

from sparring.catalogue import STRICT
from sparring.games.interface import Outcome, View
from sparring.games.social.split_maze.bots import navigator
from sparring.games.social.split_maze.grid import Maze, make_maze
from sparring.games.social.split_maze.walk import Walk
from sparring.games.social.talk import Talk


@dataclass(frozen=True, config=STRICT)
class SplitMaze:
    """Two agents, who each see half of a maze, must agree on every step.

    After "The Collaboration Gap", arXiv:2511.02687. Explicit steps and the score are our own.

    Attributes:
        walk: `solo`: one agent sees the whole maze. `both`: after the pair, the first agent walks the same maze
            alone and unpaid, which gives the `collaboration_gap`.
        turns: For the pair. A step takes two, so a lone agent gets half as many.
        maze_seed: Every episode has the one maze that this gives.
    """

    name = "split-maze"
    scoring = "team"
    bots: ClassVar[dict[str, Any]] = {"navigator": navigator}
    walk: Literal["pair", "solo", "both"] = "pair"
    talk: Talk = "menu"
    turns: Annotated[int, Field(ge=2)] = 50
    maze_seed: int | None = None

    @property
    def agents(self) -> Sequence[str]:
        return ("player_0",) if self.walk == "solo" else ("player_0", "player_1")

    def start(self, seed: int) -> "Walks":
        return Walks(self, make_maze(seed if self.maze_seed is None else self.maze_seed))


class Walks:
    def __init__(self, game: SplitMaze, maze: Maze) -> None:
        pair, solo = (
            Walk(maze, game.agents, game.talk, game.turns),
            Walk(maze, game.agents[:1], "none", game.turns // 2),
        )
        self._agents, self._walks = game.agents, {"pair": [pair], "solo": [solo], "both": [pair, solo]}[game.walk]
        self._scores: list[float] = []  # of the walks that are over

    def to_act(self) -> Sequence[str]:
        return [walk.mover for walk in self._walks[len(self._scores) :][:1]]

    def view(self, agent: str) -> View:
        alone = self._scores and agent == self._agents[0]
        return self._walks[-1 if alone else 0].view(agent)

    def step(self, actions: Mapping[str, str]) -> Outcome:
        walk = self._walks[len(self._scores)]
        walk.play(actions[walk.mover])
        return self._end([walk.score()]) if walk.over else Outcome()

    def forfeit(self, agents: Collection[str]) -> Outcome:
        return self._end([0.0] * (len(self._walks) - len(self._scores)))

    def _end(self, scores: list[float]) -> Outcome:
        first, rewards = self._walks[0], {} if self._scores else dict.fromkeys(self._agents, scores[0])
        self._scores += scores
        metrics: dict[str, float] = {"success": first.success, "crashed": first.crashed, "turns": first.turn}
        if len(self._scores) == 2:
            metrics |= {"solo_score": self._scores[1], "collaboration_gap": self._scores[1] - self._scores[0]}
        return Outcome(rewards=rewards, terminated=not self.to_act(), metrics=metrics)
