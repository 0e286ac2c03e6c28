"""Reads and writes tables as JSON and JSON Lines."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any, TextIO

import pyarrow as pa

from sparring.core.errors import SparringError
from sparring.core.io import without_repeats
from sparring.core.limits import NESTING, nests_deeper
from sparring.tables import cells
from sparring.tables.messages import is_chat

_NEXT_VALUE = re.compile(r"[^\s\ufeff]")  # joining files leaves byte-order marks inside
_OF_ONE_EPISODE = {"reward", "messages", "traj", "traces", "completion", "conversations"}
_ROWS_OF_LOGS = ("simulations", "samples")  # of tau2-bench and of Inspect, beside other lists

Unwrap = Callable[[Any], Iterable[Any]]


def write(table: pa.Table, file: TextIO, *, lines: bool) -> None:
    rows = (row for batch in table.to_batches(4096) for row in batch.to_pylist())
    texts = map(json.JSONEncoder(ensure_ascii=False, default=str).encode, rows)
    if lines:
        file.writelines(f"{text}\n" for text in texts)
    else:
        file.writelines(chain("[", (f"{',' if index else ''}\n{text}" for index, text in enumerate(texts)), "\n]\n"))


def read(text: str, unwrap: Unwrap) -> pa.Table:
    """One record after another, or one value that holds them all, whatever the file's name promises."""
    values = json_values(text)
    head = list(islice(values, 2))
    return from_records(unwrap(head[0]) if len(head) == 1 else chain(head, values))


def from_records(records: Iterable[Any]) -> pa.Table:
    """A table with every key that any record has. A record that is a list is a conversation."""
    columns: dict[str, list[Any]] = {}
    for row, record in enumerate(records):
        if isinstance(record, list) and (not record or is_chat(record)):
            record = {"messages": record}
        if not isinstance(record, dict | Mapping):
            raise SparringError(f'Row {row + 1} is not an object with named values, as in {{"reward": 1}}.')
        if record.keys() != columns.keys():
            columns |= {name: [None] * row for name in record if name not in columns}
            record = dict.fromkeys(columns) | dict(record)
        for name, value in record.items():
            columns[name].append(value)
    return pa.table({str(name): cells.array(values) for name, values in columns.items()})


def json_values(text: str) -> Iterator[Any]:
    decoder, position = json.JSONDecoder(object_pairs_hook=without_repeats), 0
    levels = NESTING.value
    while start := _NEXT_VALUE.search(text, position):
        position = start.start()
        try:
            value, end = decoder.raw_decode(text, position)
            if text.count("[", position, end) + text.count("{", position, end) > levels and nests_deeper(value, levels):
                raise RecursionError
        except (ValueError, RecursionError) as error:
            raise _explained(error, text, position) from error
        position = end
        yield value


def _explained(error: Exception, text: str, start: int) -> SparringError:
    def line(position: int) -> int:
        return text.count("\n", 0, position) + 1

    if isinstance(error, RecursionError):
        return NESTING.refusal(f"The JSON that starts on line {line(start)} has")
    if not isinstance(error, json.JSONDecodeError):
        return SparringError(f"The JSON that starts on line {line(start)} cannot be read: {error}.")
    end = len(text.rstrip())
    if error.pos >= end or (line(error.pos) == line(end) and not text.endswith(("}", "]"), 0, end)):
        return SparringError(
            f"The file is cut off: it ends on line {line(end)}, in the middle of a record. "
            "Copy it again, or delete the unfinished record."
        )
    began = f", in the JSON that starts on line {line(start)}" if line(start) != error.lineno else ""
    return SparringError(
        f"Bad JSON on line {error.lineno}, column {error.colno}{began}: {error.msg.removesuffix(' at')}. "
        "Correct it, or copy the file again if it was cut off."
    )


def unwrapped(value: Any) -> Iterable[Any]:
    """The records of a file's only value: a list, columns as pandas saves them, or a list under one key."""
    if not isinstance(value, dict) or not value:
        return value if isinstance(value, list) else [value]
    for key in _ROWS_OF_LOGS:
        rows = value.get(key)
        if isinstance(rows, list) and rows and isinstance(rows[0], dict) and "messages" in rows[0]:
            return rows
    if is_chat(value.get("chosen")):  # one preference pair, whose lists of messages could pass for columns
        return [value]
    parts = list(value.values())
    if all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        return ({name: part[key] for name, part in value.items()} for key in parts[0])
    if len(parts) > 1 and all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
        return (dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True))
    tables = [key for key, part in value.items() if isinstance(part, list) and part and isinstance(part[0], dict)]
    if not tables or _OF_ONE_EPISODE.intersection(value):
        return [value]
    if len(tables) > 1:
        raise SparringError(f"The rows could be under {tables[0]!r} or {tables[1]!r}. Save one of these lists alone.")
    return value[tables[0]]
