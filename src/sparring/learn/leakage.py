"""Keeps a game's held-out tasks out of the transcripts that a run learns from."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sparring.errors import SparringError
from sparring.games import Game
from sparring.games.holdout import held_out_keys, task_key
from sparring.games.interface import name_of
from sparring.tables import Steps
from sparring.tables.logs.conversation import text_of
from sparring.tables.logs.log import decoded, field

_READ = ("episode", "game", "task", "observation", "messages")


def without_held_out(steps: Steps, games: Sequence[Game], share: float) -> Steps:
    """Without the episodes that pose a test or validation prompt. The user is told how many those are."""
    keys = {key for game in games for key in held_out_keys(game, share)}
    tested = {name_of(game) for game in games if "test" in getattr(game, "splits", ())} if share else set()
    if not keys and not tested:
        return steps
    rows = steps.arrow.select([name for name in _READ if name in steps]).to_pylist()
    episode = steps.ids("group", "episode")
    leaking = np.bincount(episode, [_poses(row, keys) or _is_test(row, tested) for row in rows]) > 0
    if leaking.all():
        raise SparringError(
            "Every episode of the data poses a test or validation task. Give transcripts of other tasks, or set "
            "evaluate.hold_out=0 to learn from these all the same."
        )
    if leaking.any():
        logging.getLogger("sparring").warning(
            "%d of the data's %d episodes pose a test or validation task, and are left out.",
            leaking.sum(),
            len(leaking),
        )
    return steps.take(~leaking[episode])


def _poses(row: Mapping[str, Any], keys: Collection[str]) -> bool:
    return any(task_key(text) in keys for text in _prompts(row))


def _is_test(row: Mapping[str, Any], games: Collection[str]) -> bool:
    """Generated tasks are in no list, but the steps that `eval` writes name their split."""
    return row.get("game") in games and str(row.get("task")).startswith("test-")


def _prompts(row: Mapping[str, Any]) -> Iterator[str]:
    yield str(row.get("observation") or "")
    messages = decoded(row.get("messages"))
    for message in messages if isinstance(messages, list) else ():
        if field(message, "role") == "user":
            yield text_of(decoded(message))
