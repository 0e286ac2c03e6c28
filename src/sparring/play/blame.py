"""Whose reply made a game crash, where it could be any of several."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from itertools import groupby
from typing import Any

from sparring.core.errors import crashes_ignored
from sparring.games import Game

Row = Mapping[str, Any]


def sole_culprit(game: Game, seed: int, rows: Sequence[Row], suspects: Collection[str]) -> str | None:
    """The one suspect without whose last reply the episode would have gone on, if there is just one.

    A game may read a reply only later, as with sealed bids, so the last to move may be innocent. The episode is
    replayed with each suspect's last reply replaced by another's.
    """
    last = {row["agent"]: row for row in rows if row["agent"] in suspects and row["action"] is not None}
    found = [
        agent
        for agent, own in last.items()
        if any(
            _survives(game, seed, [{**row, "action": other["action"]} if row is own else row for row in rows])
            for other in last.values()
            if other is not own
        )
    ]
    return found[0] if len(found) == 1 else None


def _survives(game: Game, seed: int, rows: Sequence[Row]) -> bool:
    with crashes_ignored(), ExitStack() as stack:
        state = game.start(seed)
        if hasattr(state, "close"):
            stack.callback(state.close)
        for _, step in groupby(rows, lambda row: row["tick"]):
            outcome = state.step({row["agent"]: row["action"] for row in step if row["action"] is not None})
            if outcome.terminated or outcome.truncated:
                return True
        for agent in state.to_act():
            state.view(agent)
        return True
    return False
