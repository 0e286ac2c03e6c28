"""Recognises other tools' logs by their columns, and turns them into step tables."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from sparring.core.errors import SparringError
from sparring.tables import io
from sparring.tables.importers import chat, inspect_ai, nemo_gym, preferences, tau_bench, trl, verifiers, verl
from sparring.tables.importers.base import Log, check_keys, lookalikes, require
from sparring.tables.schema import Raw, clean, plain

_IMPORTERS = [  # by the columns that they are known by, from the most telling to the least
    ({"responses_create_params", "response"}, nemo_gym.convert),
    ({"task_id", "messages", "termination_reason", "reward_info"}, tau_bench.convert_tau2),
    (inspect_ai.COLUMNS, inspect_ai.convert),
    ({"input", "output", "score"}, verl.convert),
    (trl.COLUMNS, trl.convert),
    ({"task_id", "traj"}, tau_bench.convert),
    ({"traces", "task"}, verifiers.convert_traces),
    ({"example_id", "prompt", "completion"}, verifiers.convert_results),
    (set(preferences.SIDES), preferences.convert),
]
_TEXTS = ("prompt", "completion", "system", "input", "output", *preferences.SIDES)
_OTHER_NAMES = (
    *("conversations", "conversation", "tools", "traj", "trajectory", "traces", "score", "label", "info"),
    *("step", "uid", "group_id", "task_id", "prompt_id", "example_id", "is_truncated", "termination_reason"),
)


def read_log(source: Any, columns: Mapping[str, str] | None = None, needs: Collection[str] = ()) -> pa.Table:
    """Any source's table with our names and types, for `recognise`.

    Args:
        columns: Our names to the source's. The source's columns are kept too.
        needs: Columns that the caller will use. They are found in any letter case, and a bad cell is an error.
    """
    columns = columns or {}
    raw = io.load(source, [*columns.values(), *needs])
    with io.naming(source):
        return clean_log(raw, columns, needs)


def clean_log(raw: Raw, columns: Mapping[str, str], needs: Collection[str] = ()) -> pa.Table:
    """As `clean`. The columns that an importer reads are found in any letter case, and their text stays text."""
    if importer_of({plain(name) for name in (*raw.table.column_names, *columns)}):
        texts = {plain(columns.get(name, name)) for name in _TEXTS}
        raw = replace(raw, untyped={name for name in raw.untyped if plain(name) not in texts})
        raw, needs = inspect_ai.with_grades_as_numbers(raw), [*needs, *_TEXTS, *_OTHER_NAMES]
    return clean(raw, columns, needs)


def importer_of(columns: set[str]) -> Callable[[pa.Table], Log] | None:
    if "episode" in columns:
        return None
    for known_by, convert in _IMPORTERS:
        if known_by <= columns:
            return convert
    return chat.convert if chat.matches(columns) else None


def recognise_filled(table: pa.Table) -> Log:
    """As `recognise`, for a command that needs rows, and shows the notes."""
    if not len(table):
        raise SparringError("The table has no rows.")
    log = recognise(table)
    return log._replace(notes=[*log.notes, *lookalikes(log.steps)])


def recognise(table: pa.Table) -> Log:
    """The steps in a table. One with an `episode` column is a step table already."""
    if convert := importer_of(set(table.column_names)):
        return convert(table)
    require(table, "episode", "reward")
    check_keys(table, "episode", "group", "agent")
    pooled = "There is no column 'group', so all episodes are one group. To name one: --column group=NAME."
    return Log("step table", table, () if "group" in table.column_names else (pooled,))
