"""Replaying an episode from its seed: to branch a state that cannot be copied, and to find who crashed a game."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache
from itertools import groupby
from typing import Any

from sparring.core.errors import Outage, SparringError, crashes_ignored
from sparring.core.seeding import derive
from sparring.games import Game, State, View
from sparring.games.base import GameInfo, close_state, name_of

Row = Mapping[str, Any]
TRIES = 1000  # for each branch
_FEW_TASKS = 32


class Replay:
    """The `branch` of a one-agent game that has none, by rejection sampling.

    It starts the game from fresh seeds and repeats the agent's actions, until the agent sees just what it saw.
    So what it cannot see is drawn as its knowledge implies. The episode's own seed and state are not given to it.
    """

    def __init__(self, game: Game, rows: Sequence[Row], view: View) -> None:
        self._game, self._rows, self._made, self._view = game, rows, len(rows), view  # more rows will come
        self._found: dict[int, int] = {}  # a search asks for the same branch many times

    def __call__(self, seed: int) -> State:
        check_repeatable(self._game)
        starts = [self._found[seed]] if seed in self._found else self._fresh(seed)
        for start in starts:
            with ExitStack() as rejected:
                state = self._game.start(start)
                rejected.callback(close_state, state)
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
        size = GameInfo(self._game).task_count or 0
        first = self._rows[0]["observation"] if self._made else self._view.observation
        if size > _FEW_TASKS and (tasks := _tasks_by_observation(self._game.start, size).get(hash(first))):
            return (x // 2 // size * size + tasks[derive(x) % len(tasks)] for x in seeds)
        return seeds

    def _repeats(self, state: State) -> bool:
        [agent] = self._game.agents
        for row in self._rows[: self._made]:
            if not state.to_act():
                return False
            view = state.view(agent)
            if view.observation != row["observation"]:
                return False
            if row["action"] is None:  # it was invalid, and the agent tried again
                continue
            if view.accepted(row["action"]) is None:
                return False
            outcome = state.step({agent: row["action"]})
            if outcome.terminated or outcome.truncated:
                return False
        return bool(state.to_act()) and state.view(agent) == self._view


def check_repeatable(game: Game) -> None:
    """Refuse to branch a game in which an action that is only tried out would really be made."""
    if GameInfo(game).outside_agent:
        raise SparringError(
            f"This method branches off in the middle of an episode, and the agent of {name_of(game)} is a program "
            "that cannot be copied there. Use one that plays whole episodes, such as grpo, gigpo or gae."
        )
    if GameInfo(game).side_effects:
        raise SparringError(
            f"This method tries actions out in branches, and each branch would really run the tools of {name_of(game)} "
            "again. If they change nothing outside their own episode, give the task the setting safe_to_repeat = true."
        )


def sole_culprit(game: Game, seed: int, rows: Sequence[Row], suspects: Collection[str]) -> str | None:
    """The one suspect without whose last reply the game would not have crashed, if there is just one.

    A game may read a reply only later, as with sealed bids, so the last to act may be innocent. The episode is
    replayed with each suspect's last reply replaced by another's.
    """
    last = {row["agent"]: row for row in rows if row["agent"] in suspects and row["action"] is not None}

    def survives_with(own: Row, other: Row) -> bool:
        return _survives(game, seed, [{**row, "action": other["action"]} if row is own else row for row in rows])

    found = [
        agent
        for agent, own in last.items()
        if any(survives_with(own, other) for other in last.values() if other is not own)
    ]
    return found[0] if len(found) == 1 else None


def _survives(game: Game, seed: int, rows: Sequence[Row]) -> bool:
    with crashes_ignored(), ExitStack() as stack:
        state = game.start(seed)
        stack.callback(close_state, state)
        for _, step in groupby(rows, lambda row: row["tick"]):
            outcome = state.step({row["agent"]: row["action"] for row in step if row["action"] is not None})
            if outcome.terminated or outcome.truncated:
                return True
        for agent in state.to_act():
            state.view(agent)
        return True
    return False


@lru_cache(8)
def _tasks_by_observation(start: Callable[[int], State], size: int) -> Mapping[int, Sequence[int]]:
    """The tasks that open with each observation. Empty if chance has a part in it, as then any task might."""

    def first_seen(seed: int) -> int:
        state = start(seed)
        try:
            return hash("".join(state.view(agent).observation for agent in state.to_act()))
        finally:
            close_state(state)

    tasks = defaultdict(list)
    for task in range(size):
        seen = first_seen(task)
        tasks[seen].append(task)
        if task < _FEW_TASKS and seen != first_seen(task + size):
            return {}
    return tasks
