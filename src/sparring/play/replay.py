"""Branches of a game of one agent whose state cannot be copied."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

from sparring.core.errors import Outage, SparringError
from sparring.core.seeding import derive
from sparring.games import Game, State, View
from sparring.games.base import name_of
from sparring.play.config import task_count

TRIES = 1000  # for each branch
_FEW_TASKS = 32


class Replay:
    """Starts the game from fresh seeds and makes the agent's actions again, until it sees just what it saw.

    So what it cannot see is drawn as its knowledge implies. The episode's own seed and state are not given to it.
    """

    def __init__(self, game: Game, rows: Sequence[Mapping[str, Any]], view: View) -> None:
        self._game, self._rows, self._made, self._view = game, rows, len(rows), view  # more rows will come
        self._found: dict[int, int] = {}  # a search asks for the same branch many times

    def __call__(self, seed: int) -> State:
        check_repeatable(self._game)
        for start in [self._found[seed]] if seed in self._found else self._fresh(seed):
            with ExitStack() as rejected:
                rejected.callback(close, state := self._game.start(start))
                if self._repeats(state):
                    self._found[seed] = start
                    rejected.pop_all()
                    return state
        raise Outage(
            f"No replay looked like the episode, in up to {TRIES} tries. Give the game's state a method "
            "branch(agent, seed)."
        )

    def _fresh(self, seed: int) -> Iterator[int]:
        seeds = (derive(seed, "replay", number) for number in range(TRIES))
        size = task_count(self._game) or 0
        first = self._rows[0]["observation"] if self._made else self._view.observation
        if size > _FEW_TASKS and (tasks := _tasks_by_look(self._game.start, size).get(hash(first))):
            return (x // 2 // size * size + tasks[derive(x) % len(tasks)] for x in seeds)
        return seeds

    def _repeats(self, state: State) -> bool:
        [agent] = self._game.agents
        for row in self._rows[: self._made]:
            if not state.to_act() or (view := state.view(agent)).observation != row["observation"]:
                return False
            if row["action"] is None:  # it was invalid, and the agent tried again
                continue
            if view.accepted(row["action"]) is None:
                return False
            if (outcome := state.step({agent: row["action"]})).terminated or outcome.truncated:
                return False
        return bool(state.to_act()) and state.view(agent) == self._view


def check_repeatable(game: Game) -> None:
    """Refuse to branch a game in which an action that is only tried out would really be made."""
    if getattr(game, "side_effects", False):
        raise SparringError(
            f"This method tries moves out in branches, and each branch would really run the tools of {name_of(game)} "
            "again. If they change nothing outside their own episode, give the task the setting safe_to_repeat = true."
        )


def close(state: State) -> None:
    if hasattr(state, "close"):
        state.close()


@lru_cache(8)
def _tasks_by_look(start: Callable[[int], State], size: int) -> Mapping[int, Sequence[int]]:
    """The tasks that open with each observation. Empty if luck has a part in it, as then any task might."""

    def look(seed: int) -> int:
        state = start(seed)
        try:
            return hash("".join(state.view(agent).observation for agent in state.to_act()))
        finally:
            close(state)

    tasks = defaultdict(list)
    for task in range(size):
        tasks[seen := look(task)].append(task)
        if task < _FEW_TASKS and seen != look(task + size):
            return {}
    return tasks
