"""Recognises other tools' logs by their columns, and turns them into step tables."""

from types import ModuleType

import pyarrow as pa

from sparring.tables.logs import chat, tau_bench, trl, verifiers, verifiers_traces, verl
from sparring.tables.logs.log import Log, check_keys, require

_IMPORTERS = (verl, trl, tau_bench, verifiers_traces, verifiers, chat)  # from the most telling columns to the least


def importer_of(columns: set[str]) -> ModuleType | None:
    return None if "episode" in columns else next((x for x in _IMPORTERS if x.matches(columns)), None)


def recognise(table: pa.Table) -> Log:
    """The steps in a table. One with an `episode` column is a step table already."""
    if importer := importer_of(set(table.column_names)):
        return importer.convert(table)
    require(table, "episode", "reward")
    check_keys(table, "episode", "group", "agent")
    pooled = "There is no column 'group', so all episodes are one group. To name one: --column group=NAME."
    return Log("step table", table, () if "group" in table.column_names else (pooled,))
