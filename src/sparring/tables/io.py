"""The one reader and writer of tables: Parquet, JSON Lines, JSON, CSV and TSV, in one file or in shards."""

import inspect
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from glob import glob, has_magic
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sparring.core.errors import SparringError, listed
from sparring.core.io import atomic, check_version, output_file, read_text, writing
from sparring.core.limits import MB, NESTING, RECORD_MB
from sparring.core.specs import TABLE_SUFFIXES, shards_in
from sparring.tables import cells, delimited, prefixes, records
from sparring.tables.schema import Raw, check_distinct
from sparring.tables.summaries import without_summaries

_VERSION_KEY = b"sparring.version"  # in Parquet's metadata
ALSO_READ = {".pq": ".parquet", ".ndjson": ".jsonl", ".txt": ".csv"}  # Excel's "Unicode Text" ends in .txt
_READ = (*TABLE_SUFFIXES, *ALSO_READ)
_CHAT_ROWS = 256  # read at a time, as whole conversations can pass the 2 GB that one Arrow array holds
_SPLIT = re.compile(r"(?i)(?<![a-z])(train|test|val|valid|validation|dev|eval)(?![a-z])")


@contextmanager
def output_table(out: str | Path | None, *, force: bool) -> Iterator[Path | None]:
    """As `output_file`, for a command that writes a table if it is given a name for it."""
    if out is None:
        yield None
        return
    with writing(Path(out)):
        format_of(Path(out))
    with output_file(Path(out), force=force) as target:
        yield target


def write(table: pa.Table, path: Path, *, force: bool, compact: bool = True) -> None:
    """Write a table in the format that its name ends in. With `compact` a conversation is stored once."""
    suffix = format_of(path)
    if path.exists() and not force:
        raise SparringError(f"{path} already exists. Choose another name, or pass --force to replace it.")
    if compact:
        # Parquet's dictionary holds each message once by itself, and so leaves `messages` whole for every reader.
        whole = ["messages"] if suffix == ".parquet" and _has_message_lists(table.schema) else []
        table = prefixes.compressed(table, [name for name in prefixes.GROWING if name not in whole])
    with atomic(path) as scratch:
        if suffix == ".parquet":
            try:
                _write_parquet(table, scratch)
            except pa.ArrowNotImplementedError as error:
                raise SparringError(f"Cannot write {path}: {error} JSON Lines can hold it.") from error
            return
        with scratch.open("w", encoding="utf-8", newline="") as file:
            if suffix in (".csv", ".tsv"):
                delimited.write(table, file, "," if suffix == ".csv" else "\t")
            else:
                records.write(table, file, lines=suffix == ".jsonl")


def _has_message_lists(schema: pa.Schema) -> bool:
    return any(field.name == "messages" and pa.types.is_nested(field.type) for field in schema)


def _write_parquet(table: pa.Table, path: Path) -> None:
    version = prefixes.version_of(table) or 1  # the oldest that holds it
    options: dict[str, Any] = {}
    if _has_message_lists(table.schema):
        # By default a dictionary is given up at 1 MB. That is right for floats, which seldom repeat.
        options = {"use_dictionary": _leaves_without_floats(table.schema), "dictionary_pagesize_limit": 1000 * MB}
    pq.write_table(table.replace_schema_metadata({_VERSION_KEY: str(version)}), path, compression="zstd", **options)


def _leaves_without_floats(schema: pa.Schema) -> list[str]:
    """The paths of Parquet's own columns, such as `messages.list.element.content`."""
    footer = pa.BufferOutputStream()
    pq.write_metadata(schema, footer)
    leaves = pq.read_metadata(pa.BufferReader(footer.getvalue())).schema
    return [leaf.path for leaf in leaves if leaf.physical_type not in ("FLOAT", "DOUBLE")]


def load(source: Any, expected: Collection[str] = (), unwrap: records.Unwrap = records.unwrapped) -> Raw:
    """Any source's table as it is, which `schema.clean` then gives our names and types.

    Args:
        source: A file, a folder, a pattern or a list of these; one of our tables, an Arrow table, a pandas or Polars
            frame, rows, or a dict of columns.
        expected: Names that a header may have.
        unwrap: Finds the records in a file of one JSON value.
    """
    if files := files_of(source):
        return _joined(files, [read_raw(file, expected, unwrap) for file in files])
    return raw_from_memory(source)


def raw_from_memory(data: Any) -> Raw:
    """A frame that was made from a spreadsheet still has its totals. One of our own tables has none."""
    table = from_memory(data)
    return prefixes.expanded(Raw(table if "arrow" in getattr(data, "__dict__", {}) else without_summaries(table)))


@contextmanager
def naming(source: Any, only: type[SparringError] = SparringError) -> Iterator[None]:
    """Start an error's message with the file that it is about."""
    try:
        yield
    except only as error:
        if not _names_files(source):
            raise
        name = listed([*map(str, source)], 3) if isinstance(source, list | tuple) else source
        raise SparringError(f"{name}: {error}") from error


def format_of(path: Path, aliases: Mapping[str, str] | None = None) -> str:
    if path.is_dir():
        raise SparringError(f"{path} is a folder. Name a file.")
    suffix = (aliases or {}).get(path.suffix.lower(), path.suffix.lower())
    if suffix not in TABLE_SUFFIXES:
        raise SparringError(f"Cannot tell the format of {path}. Tables are saved as {', '.join(TABLE_SUFFIXES)}.")
    return suffix


def read_raw(path: Path, expected: Collection[str], unwrap: records.Unwrap = records.unwrapped) -> Raw:
    """As `load`, for one file."""
    suffix = format_of(path, ALSO_READ)
    raw = Raw(_read_parquet(path)) if suffix == ".parquet" else _read_written(path, suffix, expected, unwrap)
    with naming(path):
        raw = prefixes.expanded(raw)
        _check_row_sizes(raw.table)
    return raw


def _read_written(path: Path, suffix: str, expected: Collection[str], unwrap: records.Unwrap) -> Raw:
    text = unfenced(read_text(path))
    with naming(path):
        if not text or text.isspace():
            raise SparringError("The file is empty.")
        if suffix in (".csv", ".tsv"):
            return delimited.read(text, expected)
        return Raw(without_summaries(records.read(text, unwrap)))


def _read_parquet(path: Path) -> pa.Table:
    try:
        path.open("rb").close()  # for the system's own words, if it cannot be opened
        # Given a Python file, Arrow's threads may still hold its buffers at exit, which aborts the process.
        with pa.OSFile(str(path)) as handle, pq.ParquetFile(handle, **_depth_allowed()) as file:
            version = (file.schema_arrow.metadata or {}).get(_VERSION_KEY)  # only our own files have one
            check_version(path, {"version": (version or b"1").decode()}, prefixes.VERSION)
            with naming(path):
                _check_nesting(file.schema_arrow)
                for group in map(file.metadata.row_group, range(file.num_row_groups)):  # before it is decompressed
                    RECORD_MB.check(group.total_byte_size / max(group.num_rows, 1) / MB, "A row has")
                table = _read_rows(file)
                return table if version else without_summaries(table)
    except (OSError, pa.ArrowException) as error:
        if "too deeply nested" in str(error):
            raise NESTING.refusal(f"{path} has") from error
        reason = getattr(error, "strerror", None) or f"it is cut off or is not Parquet. Copy it again ({error})"
        raise SparringError(f"Cannot read {path}: {reason}.") from error


def _read_rows(file: pq.ParquetFile) -> pa.Table:
    if not _has_message_lists(file.schema_arrow):
        return file.read()
    batched = pa.Table.from_batches(file.iter_batches(_CHAT_ROWS), file.schema_arrow)
    return pa.table([cells.combined(column) for column in batched.columns], schema=batched.schema)


def _check_row_sizes(table: pa.Table) -> None:
    """Refuse a row over the size limit. It bisects, so that a large table of small rows takes a few steps."""
    # The bytes of these are shared between rows, and each slice would count them all.
    own = [i for i, x in enumerate(table.schema.types) if not (pa.types.is_dictionary(x) or "_view" in str(x))]
    table, most, spans = table.select(own), RECORD_MB.value * MB, [(0, len(table))]
    while spans:
        start, count = spans.pop()
        if count and table.slice(start, count).nbytes > most:
            if count == 1:
                raise RECORD_MB.refusal(f"Row {start + 1} has")
            spans += [(start + count // 2, count - count // 2), (start, count // 2)]


def _check_nesting(schema: pa.Schema) -> None:
    """Refuse a column over the nesting limit. A row counts as one level, as it does in JSON Lines."""
    for field in schema:
        types, levels = [field.type], 1
        while types := [x.field(i).type for x in types for i in range(x.num_fields)]:
            levels += 1
        NESTING.check(levels, f"The column {field.name!r} has")


def _depth_allowed() -> dict[str, int]:
    """Newer versions of Arrow have a limit of their own, for which a list counts twice."""
    limited = "schema_depth_limit" in inspect.signature(pq.ParquetFile).parameters
    return {"schema_depth_limit": 2 * NESTING.value + 2} if limited else {}


def unfenced(text: str) -> str:
    """Without the code fence of a table that was copied from a chat. Lines keep their numbers."""
    if opening := re.match(r"(\s*)```\w*", text):
        return opening[1] + text[opening.end() :].rstrip().removesuffix("```")
    return text


def from_polars(data: Any) -> Any:
    """A Polars frame as an Arrow table. Left to Arrow it would have string views, which Arrow cannot slice."""
    return data.to_arrow() if hasattr(type(data), "to_arrow") else data


def from_memory(data: Any) -> pa.Table:
    data = getattr(data, "__dict__", {}).get("arrow", data)  # getattr would find a frame's column of that name
    data = from_polars(data)
    if getattr(getattr(data, "index", None), "inferred_type", None) == "mixed-integer":  # as after `loc["Total"] =`
        data = data.rename(index=str)
    try:
        if isinstance(data, Mapping):
            return pa.table({name: cells.array(x) if isinstance(x, list) else x for name, x in data.items()})
        if objects := object_columns(data):
            table = pa.table(data.assign(**dict.fromkeys(objects)))
            return pa.table({x: cells.array(objects[x]) if x in objects else table[x] for x in table.column_names})
        if hasattr(type(data), "columns") or hasattr(data, "__arrow_c_stream__"):
            return pa.table(data)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise SparringError(f"Cannot make a table of this data: {error}.") from error
    if not isinstance(data, Iterable):
        raise SparringError(f"Expected a path, a table, a frame or a list of rows, got {type(data).__name__}.")
    return records.from_records(data)


def object_columns(frame: Any) -> dict[str, list[Any]]:
    """The columns of a pandas frame that hold Python's own values, which Arrow would refuse or make alike."""
    if not hasattr(type(frame), "select_dtypes"):
        return {}
    check_distinct(list(frame.columns))
    return {
        name: [x.tolist() if isinstance(x, np.ndarray) else x for x in column.where(column.notna(), None)]
        for name, column in frame.items()
        if isinstance(name, str) and column.dtype == object
    }


def files_of(source: Any) -> list[Path] | None:
    """The files of a path, a folder, a pattern or a list of these. None for rows in memory."""
    if not _names_files(source):
        return None
    items = source if isinstance(source, list | tuple) else [source]
    files = [file for item in items for file in _files_at(Path(item).expanduser())]
    if len({file.resolve() for file in files}) < len(files):
        raise SparringError(f"A file is named twice among {listed([*map(str, files)])}. Name each once.")
    return files


def _names_files(source: Any) -> bool:
    if isinstance(source, list | tuple):
        return bool(source) and all(_is_path(item) for item in source)
    return isinstance(source, str | PathLike)


def _is_path(item: Any) -> bool:
    """A prompt is text too, and may end in the name of a file."""
    if not isinstance(item, str) or "\n" in item or len(item) > 1000:
        return isinstance(item, PathLike)
    ends_as_table = Path(item).suffix.lower() in _READ
    if ends_as_table and " " not in item:
        return True
    return (ends_as_table or "/" in item.strip("/")) and bool(glob(item))  # noqa: PTH207 (it may be absolute)


def _files_at(path: Path) -> list[Path]:
    try:
        is_folder, exists = path.is_dir(), path.exists()
    except OSError as error:
        raise SparringError(f"Cannot read {path}: {error.strerror}.") from error
    if not is_folder and (exists or not has_magic(str(path))):
        return [path]
    files = sorted(filter(Path.is_file, shards_in(path, _READ)), key=_in_order)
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


def _joined(files: Sequence[Path], parts: Sequence[Raw]) -> Raw:
    """The rows of all files, in order. A column that a file lacks is empty there."""
    if len(parts) == 1:
        return parts[0]
    for part in parts:
        check_distinct(part.table.column_names)
    names = dict.fromkeys(name for part in parts for name in part.table.column_names)
    table = pa.table({name: _joined_column(name, parts) for name in names})
    untyped = {name for part in parts for name in part.untyped if cells.is_text(table[name])}
    marks = {part.decimal for part in parts}
    sizes = {file: len(part.table) for file, part in zip(files, parts, strict=True)}
    captions = [caption for part in parts for caption in part.captions]
    return Raw(table, untyped, marks.pop() if len(marks) == 1 else None, sizes, captions)


def _joined_column(name: str, parts: Sequence[Raw]) -> cells.Array:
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
