"""A table that is spread over several files: a folder, a pattern or a list of them."""

import re
from collections.abc import Collection, Sequence
from glob import glob, has_magic
from os import PathLike
from pathlib import Path
from typing import Any

import pyarrow as pa

from sparring.core.errors import SparringError, listed
from sparring.core.specs import shards_in
from sparring.tables import cells
from sparring.tables.schema import Raw, check_distinct

_SPLIT = re.compile(r"(?i)(?<![a-z])(train|test|val|valid|validation|dev|eval)(?![a-z])")


def files_of(source: Any, suffixes: Collection[str]) -> list[Path] | None:
    """The files that a source names, or None if it holds the rows itself. `suffixes` are those of tables."""
    if not names_files(source, suffixes):
        return None
    items = source if isinstance(source, list | tuple) else [source]
    files = [file for item in items for file in _expanded(Path(item).expanduser(), suffixes)]
    if len({file.resolve() for file in files}) < len(files):
        raise SparringError(f"A file is named twice among {listed([*map(str, files)])}. Name each once.")
    return files


def names_files(source: Any, suffixes: Collection[str]) -> bool:
    if isinstance(source, list | tuple):
        return bool(source) and all(_is_path(item, suffixes) for item in source)
    return isinstance(source, str | PathLike)


def _is_path(item: Any, suffixes: Collection[str]) -> bool:
    """A prompt is text too, and may end in the name of a file."""
    if not isinstance(item, str) or "\n" in item or len(item) > 1000:
        return isinstance(item, PathLike)
    ends_as_table = Path(item).suffix.lower() in suffixes
    if ends_as_table and " " not in item:
        return True
    return (ends_as_table or "/" in item.strip("/")) and bool(glob(item))  # noqa: PTH207 (it may be absolute)


def _expanded(path: Path, suffixes: Collection[str]) -> list[Path]:
    try:
        is_folder, exists = path.is_dir(), path.exists()
    except OSError as error:
        raise SparringError(f"Cannot read {path}: {error.strerror}.") from error
    if not is_folder and (exists or not has_magic(str(path))):
        return [path]
    files = sorted(filter(Path.is_file, shards_in(path, suffixes)), key=_in_order)
    if is_folder:
        files = [file for file in files if not file.name.startswith((".", "_"))]
    if not files:
        raise SparringError(f"No file of a table is in {path}." if is_folder else f"No file of a table matches {path}.")
    kinds = {(file.suffix.lower(), *_SPLIT.findall(file.stem.lower())) for file in files}
    if is_folder and len(kinds) > 1:
        raise SparringError(
            f"The files in {path} differ in format or split: {listed([file.name for file in files])}. "
            f"Name those that you mean, as in '{path / 'NAME*'}{files[0].suffix}'."
        )
    return files


def _in_order(file: Path) -> list[str]:
    """So that 9 comes before 10."""
    return [part.zfill(30) if part.isdecimal() else part for part in re.split(r"(\d+)", str(file))]


def joined(files: Sequence[Path], parts: Sequence[Raw]) -> Raw:
    """The rows of all files, in order. A column that a file lacks is empty there."""
    if len(parts) == 1:
        return parts[0]
    for part in parts:
        check_distinct(part.table.column_names)
    names = dict.fromkeys(name for part in parts for name in part.table.column_names)
    table = pa.table({name: _column(name, parts) for name in names})
    untyped = {name for part in parts for name in part.untyped if cells.is_text(table[name])}
    marks = {part.decimal for part in parts}
    sizes = {file: len(part.table) for file, part in zip(files, parts, strict=True)}
    captions = [caption for part in parts for caption in part.captions]
    return Raw(table, untyped, marks.pop() if len(marks) == 1 else None, sizes, captions)


def _column(name: str, parts: Sequence[Raw]) -> cells.Array:
    own = [
        part.table[name] if name in part.table.column_names else pa.chunked_array([pa.nulls(len(part.table))])
        for part in parts
    ]
    if len({column.type for column in own}) == 1:
        return pa.chunked_array([chunk for column in own for chunk in column.chunks], own[0].type)
    values: list[Any] = []
    has_lists = any(map(cells.is_nested, own))
    for part, column in zip(parts, own, strict=True):
        is_json_text = has_lists and name in part.untyped  # as a CSV file holds lists
        values += map(cells.decoded, column.to_pylist()) if is_json_text else cells.unpadded(column)
    return cells.array(values)
