"""Recognises other tools' logs by their columns, and turns them into step tables."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any

import pyarrow as pa

from sparring.tables import io
from sparring.tables.importers import (
    chat,
    inspect_ai,
    nemo_gym,
    tau2_bench,
    tau_bench,
    trl,
    verifiers,
    verifiers_traces,
    verl,
)
from sparring.tables.importers.base import Log, check_keys, require
from sparring.tables.schema import Raw, clean, plain

# From the most telling columns to the least.
_IMPORTERS = (nemo_gym, tau2_bench, inspect_ai, verl, trl, tau_bench, verifiers_traces, verifiers, chat)
_TEXTS = ("prompt", "completion", "system", "input", "output")
_OTHER_NAMES = (
    *("conversations", "conversation", "tools", "traj", "trajectory", "traces", "score", "label", "info"),
    *("step", "uid", "group_id", "task_id", "prompt_id", "example_id", "is_truncated", "termination_reason"),
)


def read_log(source: Any, columns: Mapping[str, str] | None = None, needs: Collection[str] = ()) -> pa.Table:
    """As `io.read`, for a table that `recognise` is to be given."""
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


def importer_of(columns: set[str]) -> ModuleType | None:
    return None if "episode" in columns else next((x for x in _IMPORTERS if x.matches(columns)), None)


def recognise(table: pa.Table) -> Log:
    """The steps in a table. One with an `episode` column is a step table already."""
    importer = importer_of(set(table.column_names))
    return importer.convert(table) if importer else _step_table(table)


def _step_table(table: pa.Table) -> Log:
    require(table, "episode", "reward")
    check_keys(table, "episode", "group", "agent")
    pooled = "There is no column 'group', so all episodes are one group. To name one: --column group=NAME."
    return Log("step table", table, () if "group" in table.column_names else (pooled,))
