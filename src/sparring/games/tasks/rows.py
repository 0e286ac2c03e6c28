"""A task's rows, with every field as the user wrote it."""

import logging
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sparring.core.errors import SparringError
from sparring.core.io import read_text
from sparring.games.logged import as_messages
from sparring.games.messages import Message
from sparring.tables import cells, io, records
from sparring.tables.messages import is_chat
from sparring.tables.schema import Raw, check_distinct, plain
from sparring.tables.summaries import records_without_summaries

Row = Mapping[str, Any]
_IDS = ("id", "task_id", "example_id", "problem_id", "question_id", "instance_id", "unique_id", "uid", "uuid")
_LONGEST_ID = 200


def read_rows(source: Any, prompt: str, expected: Collection[str]) -> list[Row]:
    """The rows of files, a frame or a list. `expected` are fields that help to find the header of a CSV file."""
    if files := io.files_of(source):
        found = [row for file in files for row in _read_file(file, prompt, expected)]
    elif isinstance(source, Mapping) or hasattr(type(source), "columns"):
        found = _true_rows(_from_columns(source))
    elif isinstance(source, Iterable):
        found = _true_rows(list(source))
    else:
        raise SparringError(f"A task's data is a file, a list, a frame or a function of a seed, not {source!r:.60}.")
    with io.naming(source):
        if not found:
            raise SparringError("There are no rows.")
    return [as_row(record, prompt) for record in found]


def as_row(record: Any, prompt: str) -> Row:
    return record if isinstance(record, Mapping) else {prompt: record}


def spelling(row: Row, name: str) -> str | None:
    """The row's own name for a field, which may differ in case and spaces."""
    return name if name in row else next((key for key in row if plain(str(key)) == plain(name)), None)


def id_of(row: Row) -> str | None:
    """The row's own id, if it has one."""
    fields = {plain(str(name)): value for name, value in row.items()}
    for value in map(fields.get, _IDS):
        if isinstance(value, float) and value.is_integer():  # a frame's whole numbers, if one is missing
            value = int(value)
        if isinstance(value, str | Integral) and 0 < len(text := str(value).strip()) <= _LONGEST_ID:
            return text.encode(errors="replace").decode()
    return None


def read_prompt(prompt: Any) -> list[Message]:
    """Text, or chat messages that end where the agent is to speak."""
    if isinstance(prompt, str) and is_chat(cells.decoded(prompt)):  # as a CSV cell holds them
        prompt = cells.decoded(prompt)
    if isinstance(prompt, str) and prompt.strip():
        return [Message("user", prompt)]
    items = prompt if isinstance(prompt, list | tuple) else []
    written = [_as_written(item) if isinstance(item, Message) else item for item in items]
    if not is_chat(written):
        raise SparringError(f"A prompt is text, or a list of messages with a role and content, not {prompt!r:.60}.")
    try:
        messages = as_messages(written)
    except SparringError as error:
        raise SparringError(f"The prompt {error}") from error
    if messages[-1].role not in ("user", "tool"):
        raise SparringError(
            f"The prompt ends with a message from the {messages[-1].role}. It must end with the user's: "
            "move a reference answer to a field of its own."
        )
    return messages


def _as_written(message: Message) -> dict[str, Any]:
    calls = [{"name": call.name, "arguments": call.arguments} for call in message.calls]
    return {"role": message.role, "content": message.content, "tool_calls": calls}


def _from_columns(source: Any) -> list[Row]:
    """Python's own values do not go through Arrow, which would give all values of a field one type."""
    if isinstance(source, Mapping):
        own = {name: values for name, values in source.items() if isinstance(values, list)}
    else:
        own = io.object_columns(source)
    rows = io.from_memory(source).to_pylist()
    return [row | {name: values[place] for name, values in own.items()} for place, row in enumerate(rows)]


def _read_file(path: Path, prompt: str, expected: Collection[str]) -> list[Any]:
    suffix = io.format_of(path, io.ALSO_READ)
    if suffix in (".json", ".jsonl"):
        return _read_json(path, prompt)
    raw = io.read_raw(path, [prompt, *expected])
    with io.naming(path):
        check_distinct(raw.table.column_names)
        if suffix == ".parquet":
            return raw.table.to_pylist()
        if [*map(plain, raw.table.column_names)] == [plain(prompt)]:
            return raw.table.column(0).to_pylist()
        rows = _with_decimal_points(raw, prompt).to_pylist()
    return [{key: cell or "" for key, cell in row.items()} for row in rows]


def _with_decimal_points(raw: Raw, prompt: str) -> pa.Table:
    """The cells stay text, but a file's decimal commas must not reach a reward that expects points."""
    columns, log = {name: raw.table[name] for name in raw.table.column_names}, logging.getLogger(__name__)
    for name in columns:
        if name not in raw.untyped or plain(name) == plain(prompt):
            continue
        column = columns[name]
        marks = cells.decimal_marks(column)
        if "," in marks and raw.decimal != ".":
            cells.numbers(name, column, raw.decimal)  # refuses what could be read in two ways
        if "," in marks and raw.decimal == "," and cells.any_match(column, ","):
            columns[name] = pc.replace_substring(pc.replace_substring(column, ".", ""), ",", ".")
            log.warning(
                f"The field {name!r} is read as numbers with decimal commas. As JSON Lines it would stay as it is."
            )
        elif marks == {","} or (raw.decimal != "." and cells.any_match(column, r"^\s*-?\d+,\d+\s*$")):
            log.warning(f"The field {name!r} keeps its commas. If it holds numbers, write them with decimal points.")
    return pa.table(columns)


def _read_json(path: Path, prompt: str) -> list[Any]:
    """Not through Arrow, which would give all values of a field one type."""
    text = io.unfenced(read_text(path))
    with io.naming(path):
        values = list(records.json_values(text))
        if len(values) == 1:
            row = as_row(values[0], prompt)
            held = row.get(spelling(row, prompt) or prompt)
            values = values if isinstance(held, str) or is_chat(held) else list(records.unwrapped(values[0]))
        return _true_rows(values)


def _true_rows(found: list[Any]) -> list[Any]:
    return records_without_summaries(found) if all(isinstance(record, Mapping) for record in found) else found
