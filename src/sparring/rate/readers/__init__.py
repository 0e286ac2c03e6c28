"""Readers: each tells from a table's columns whether it holds their format, and reads it as evidence."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from sparring.core.errors import SparringError, listed
from sparring.rate.readers import episodes, matches, payoffs, scores, votes
from sparring.rate.readers.leaderboard import Choice
from sparring.rate.readers.sheet import EXPECTED, Reading, Sheet
from sparring.tables import cells, io, records
from sparring.tables.importers.base import lookalike
from sparring.tables.schema import Raw

_READERS = (episodes.read, matches.read, payoffs.read, votes.read, scores.read_long, scores.read_wide)


def read(
    source: Any,
    columns: Mapping[str, str],
    outcomes: Mapping[Any, str],
    ignore: Sequence[str] = (),
    choice: Choice | None = None,
) -> Reading:
    source = getattr(source, "__dict__", {}).get("results", source)  # of `play`, `eval` or `arena`
    path = Path(source).expanduser() if isinstance(source, str | PathLike) else None
    if path and episodes.is_our_folder(path):
        reading = episodes.from_folder(path)
    else:
        raw = _raw(source, columns.values())
        with io.naming(source):
            reading = _read_sheet(Sheet(raw, columns, outcomes, ignore, choice or Choice()))
    if choice and reading.evidence.kind != "scores":
        raise SparringError(f"--only, --higher and --lower are for tables of scores. Read as: {reading.format}.")
    return reading


def _raw(source: Any, named: Iterable[str]) -> Raw:
    files = io.files_of(source)
    if not files:
        return io.raw_from_memory(_unnested(source) or source)
    if absent := [file for file in files if not file.exists()]:
        raise SparringError(f"There is no file or folder {absent[0]}.")
    return io.load(source, [*EXPECTED, *named], lambda x: _unnested(x) or records.unwrapped(x))


def _read_sheet(sheet: Sheet) -> Reading:
    for reader in _READERS:
        if reading := reader(sheet):
            return reading._replace(notes=[*reading.notes, *_notes_on_ids(sheet)])
    raise SparringError(
        f"Cannot tell what this table holds. Its columns: {listed(sheet.table.column_names, 20)}. For matches, "
        "name them with --column a=NAME --column b=NAME --column winner=NAME. For scores, name agent, task and score."
    )


def _notes_on_ids(sheet: Sheet) -> Iterator[str]:
    """Notes on ids that look alike. Rows are grouped by these, so a slip in one moves a rating or its interval."""
    for column in filter(None, [sheet.find("task"), *map(sheet.column, ("game", "group", "episode", "voter"))]):
        if cells.is_text(sheet.table[column]):
            yield from lookalike(sheet.shown(column), sheet.labels(column)[0])


def _unnested(value: Any) -> list[dict[str, Any]] | None:
    """Rows from {agent: {task: score}}. pandas saves {column: {row number: cell}}, which is left alone."""
    if not (isinstance(value, Mapping) and value and all(isinstance(x, Mapping) for x in value.values())):
        return None
    if any(isinstance(x, str | list | dict) for inner in value.values() for x in inner.values()):
        return None
    if all(str(key).isdecimal() for inner in value.values() for key in inner):
        return None
    return [{"agent": agent, **inner} for agent, inner in value.items()]
