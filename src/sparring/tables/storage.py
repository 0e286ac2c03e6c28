"""Tables on disk, as Parquet, JSON Lines or CSV."""

import csv
import io
import json
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq

from sparring.errors import SparringError
from sparring.files import atomic, check_version, read_text

VERSION = 1
_VERSION_KEY = b"sparring.version"
_SUFFIXES = (".parquet", ".jsonl", ".csv")
# CSV has no types. Without these, the move "4" would come back as a number and token ids as text.
_TEXT = ("observation", "action", "response", "reasoning", "agent", "game", "policy")
_NESTED = ("legal", "messages", "prompt_tokens", "tokens", "token_logprobs", "token_entropies")
# A spreadsheet runs a cell that starts with one of these. A leading apostrophe keeps it text.
_ESCAPED = ("=", "+", "-", "@", "\t", "\r", "'")


def check_target(path: Path, *, force: bool) -> None:
    """Raise unless a table may be written to `path`."""
    _suffix(path)
    if path.is_dir():
        raise SparringError(f"{path} is a folder. Name a file.")
    if path.exists() and not force:
        raise SparringError(f"{path} already exists. Choose another name, or pass --force to replace it.")


def write(table: pa.Table, path: Path, *, force: bool) -> None:
    check_target(path, force=force)
    with atomic(path) as scratch:
        if _suffix(path) == ".parquet":
            pq.write_table(table.replace_schema_metadata({_VERSION_KEY: str(VERSION)}), scratch, compression="zstd")
            return
        rows = (row for batch in table.to_batches(4096) for row in batch.to_pylist())
        with scratch.open("w", encoding="utf-8", newline="") as file:
            if _suffix(path) == ".jsonl":
                file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            else:
                writer = csv.writer(file)
                writer.writerow(table.column_names)
                writer.writerows(map(_to_cell, row.values()) for row in rows)


def read(path: Path) -> pa.Table:
    try:
        if _suffix(path) == ".parquet":
            with pq.ParquetFile(path) as file:
                version = (file.schema_arrow.metadata or {}).get(_VERSION_KEY, b"1")
                check_version(path, {"version": version.decode()}, VERSION)
                return file.read()
        data = io.BytesIO(read_text(path).encode())
        return pyarrow.json.read_json(data) if _suffix(path) == ".jsonl" else _read_csv(data)
    except (OSError, pa.ArrowException, json.JSONDecodeError) as error:
        raise SparringError(f"Cannot read {path}: {error}") from error


def _suffix(path: Path) -> str:
    if path.suffix.lower() not in _SUFFIXES:
        raise SparringError(f"Cannot tell the format of {path}. End its name with {', '.join(_SUFFIXES)}.")
    return path.suffix.lower()


def _to_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and value.startswith(_ESCAPED) else value


def _from_cell(column: str, text: str | None) -> Any:
    if text is None:
        return None
    if column in _NESTED:
        return json.loads(text)
    return text[1:] if text.startswith("'") and text[1:].startswith(_ESCAPED) else text


def _read_csv(data: io.BytesIO) -> pa.Table:
    table = pyarrow.csv.read_csv(
        data,
        parse_options=pyarrow.csv.ParseOptions(newlines_in_values=True),
        convert_options=pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(_TEXT + _NESTED, pa.string()), null_values=[""], strings_can_be_null=True
        ),
    )
    columns = {
        name: [_from_cell(name, text) for text in column.to_pylist()] if column.type == pa.string() else column
        for name, column in zip(table.column_names, table.columns, strict=True)
    }
    return pa.table(columns)
