"""The completions that TRL's trainers log: a column for each reward function, and no total or group."""

import math
from itertools import groupby

import pyarrow as pa

from sparring.core.errors import SparringError
from sparring.tables.importers.base import Log, explained, replaced, unread, values, with_defaults
from sparring.tables.importers.chat import as_steps, conversations, replies

COLUMNS = {"step", "prompt", "completion", "advantage"}


def convert(table: pa.Table) -> Log:
    notes = []
    if "reward" not in table.column_names:
        name = _reward_function(table)
        table = table.append_column("reward", table[name])
        notes.append(f"The reward is the column {name!r}.")
    unscored = [reward is None or math.isnan(reward) for reward in values(table, "reward")]
    if any(unscored):  # TRL logs NaN where no reward function gave a value
        table = with_defaults(table, failed=unscored, error=["No reward." if own else None for own in unscored])
    prompts, completions = conversations(table, "prompt", "user"), conversations(table, "completion", "assistant")
    if "group" not in table.column_names:
        runs = groupby(zip(values(table, "step"), prompts, strict=True))
        table = with_defaults(table, group=[group for group, (_, run) in enumerate(runs) for _ in run])
        notes.append("Consecutive rows with the same step and prompt are a group.")
    table = explained(table, *unread(table, COLUMNS))
    table = replaced(table, {"original_advantage": table["advantage"]}, ["advantage"])
    return Log("TRL completions", as_steps(table, map(replies, prompts, completions)), notes)


def _reward_function(table: pa.Table) -> str:
    names = [
        column.name
        for column in table.schema
        if column.name not in {*COLUMNS, "group"}
        and (pa.types.is_floating(column.type) or pa.types.is_integer(column.type))
    ]
    if len(names) != 1:
        raise SparringError(
            "TRL logs no total reward, and does not mark which columns are rewards. Name them, with any weights, "
            f"as in --column 'reward={'+'.join(f'1.0*{name}' for name in names) or 'NAME'}'."
        )
    return names[0]
