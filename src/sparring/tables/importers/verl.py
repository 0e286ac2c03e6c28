"""verl's rollout dumps: a row for each sequence, with all its turns in one string."""

import re

import numpy as np
import pyarrow as pa

from sparring.core.errors import SparringError
from sparring.tables import cells
from sparring.tables.importers.base import (
    Log,
    check_keys,
    check_rewards,
    explained,
    numbered,
    replaced,
    unread,
    values,
    with_defaults,
)

_PADDING = re.compile(r"pad[0-9a-f]{32}_\d+_0")  # the uid of a row that only fills a batch


def convert(table: pa.Table) -> Log:
    notes = ["The reward is the column 'reward', not 'score'."] if "reward" in table.column_names else []
    if not notes:
        table = table.append_column("reward", cells.numbers("score", table["score"]))
    check_rewards(table)
    check_keys(table, "uid", "group")
    real = [not _PADDING.fullmatch(str(uid)) for uid in values(table, "uid")]
    if real and not any(real):
        raise SparringError("Every row is one with which verl padded a batch.")
    if not all(real):
        table = table.filter(real)
        notes.append(f"Rows with which verl padded its batches are left out: {real.count(False)}.")
    fields, metrics = unread(table, ("input", "output", "score", "step", "uid", "request_id", "gts", "pred"))
    answers = values(table, "gts")
    table = explained(table, ({"ground_truth": x} | own for x, own in zip(answers, fields, strict=True)), metrics)
    table = with_defaults(table, observation=values(table, "input"), response=values(table, "output"))
    uids = [re.fullmatch(r"(?P<group>.+)_(?P<episode>[^_]+)_(?P<part>\d+)", str(uid)) for uid in values(table, "uid")]
    if all(uids):
        return Log("verl (v1)", _in_parts(table, [uid.groupdict() for uid in uids if uid]), notes)
    if "group" not in table.column_names:
        key = "uid" if any(values(table, "uid")) else "input"
        table = with_defaults(table, group=numbered(zip(values(table, "step"), values(table, key), strict=True)))
        notes.append(f"Rows with the same step and {key} are a group.")
    return Log("verl (legacy)", with_defaults(table, episode=range(len(table))), notes)


def _in_parts(table: pa.Table, uids: list[dict[str, str]]) -> pa.Table:
    """A uid is group_episode_part. Every part repeats the episode's score, which must count once."""
    steps = values(table, "step")
    group = numbered((step, uid["group"]) for step, uid in zip(steps, uids, strict=True))
    episode = np.array(
        numbered((step, uid["group"], uid["episode"]) for step, uid in zip(steps, uids, strict=True)), int
    )
    turn = np.array([int(uid["part"]) for uid in uids], int)
    last = np.zeros(len(table), int)
    np.maximum.at(last, episode, turn)
    reward = np.where(turn == last[episode], np.array(values(table, "reward"), float), 0.0)
    return replaced(with_defaults(table, group=group), {"episode": episode, "turn": turn, "reward": reward})
