"""CSV and TSV, as programs and spreadsheets save them."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any, NamedTuple, TextIO

import pyarrow as pa
import pyarrow.compute as pc

from sparring.errors import SparringError
from sparring.tables import cells
from sparring.tables.columns import KINDS, Raw, plain

_SEPARATORS = ",;\t|"
_HEAD_ROWS = 40  # the header is looked for in these
_BATCH_ROWS = 4096
# A spreadsheet runs a cell that starts with one of these. A leading apostrophe keeps it text.
_ESCAPED = ("=", "+", "-", "@", "\t", "\r", "'")


class _Header(NamedTuple):
    merit: tuple[float, ...]
    separator: str
    row: int
    names: list[str]


def write(table: pa.Table, file: TextIO, separator: str) -> None:
    """The names of text columns are quoted. Other programs ignore that, and `read` then keeps "4" as text."""
    quoted = [cells.is_text(table[name]) or not _is_bare(name) for name in table.column_names]
    names = ['"' + x.replace('"', '""') + '"' if q else x for x, q in zip(table.column_names, quoted, strict=True)]
    file.write(separator.join(names) + "\r\n")
    writer = csv.writer(file, delimiter=separator)
    for batch in table.to_batches(_BATCH_ROWS):
        writer.writerows(zip(*(map(_to_cell, column.to_pylist()) for column in batch.columns), strict=True))


def read(text: str, expected: Collection[str]) -> Raw:
    """The table below any title rows. `expected` are names that its header may have."""
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))  # a cell can hold a long chat
    known = {plain(name) for name in (*KINDS, *expected)}
    header = max((_find_header(text, separator, known) for separator in _SEPARATORS), key=lambda found: found.merit)
    names = [name.strip() for name in header.names]
    rows, batches = _body(text, header), []
    while batch := list(islice(rows, _BATCH_ROWS)):
        batches.append([pa.array(column, pa.string()) for column in zip(*batch, strict=True)])
    columns = [pa.chunked_array([batch[index] for batch in batches], pa.string()) for index in range(len(names))]
    marked = _marked_as_text(text, header)
    kept = [
        (name or f"column_{index + 1}", _from_cells(column, name in marked))
        for index, (name, column) in enumerate(zip(names, columns, strict=True))
        if name or pc.any(pc.not_equal(pc.utf8_trim_whitespace(column), "")).as_py()
    ]
    table = pa.table([column for _, column in kept], names=[name for name, _ in kept])
    numeric = [column for name, column in kept if name not in marked and KINDS.get(plain(name)) in (None, "number")]
    return Raw(table, set(table.column_names) - marked, _decimal_mark(numeric, header.separator))


def _reader(text: str, separator: str, *, spaced: bool, strict: bool = False) -> Any:
    return csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=spaced, strict=strict)


def _find_header(text: str, separator: str, known: Collection[str]) -> _Header:
    """The row with most of the known names or, if none has two, the first that is about as full as any."""
    rows = list(islice(_reader(text[:1_000_000], separator, spaced=True), _HEAD_ROWS))
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    named = [len({plain(cell) for cell in row if len(cell) < 100}.intersection(known)) for row in rows]
    if max(named) > 1:
        index = named.index(max(named))
    else:
        index = next(i for i, count in enumerate(filled) if count >= max(max(filled) - 1, min(max(filled), 2)))
    below = [len(row) == len(rows[index]) for row, count in zip(rows[index:], filled[index:], strict=True) if count]
    merit = (named[index] * (named[index] > 1), filled[index] > 1, sum(below) / max(len(below), 1), filled[index])
    return _Header(merit, separator, index, rows[index])


def _body(text: str, header: _Header) -> Iterator[list[str]]:
    # Spaces after a separator are layout if the header has them too. Otherwise they belong to the text.
    as_written: list[str] = next(
        islice(_reader(text[:1_000_000], header.separator, spaced=False), header.row, None), []
    )
    reader = _reader(text, header.separator, spaced=as_written != header.names, strict=True)
    width, line = len(header.names), 1
    try:
        for index, row in enumerate(reader):
            if index > header.row and any(map(str.strip, row)):
                if len(row) != width:
                    row = _fitted(row, header.names, line)
                yield row
            line = reader.line_num + 1
    except csv.Error as error:
        raise SparringError(
            f"The row that starts on line {line} has a quote that is not closed where its cell ends. "
            "If the file was cut off, copy it again or delete that row."
        ) from error


def _fitted(row: list[str], names: list[str], line: int) -> list[str]:
    """A row that differs from the header only in empty cells or unnamed columns at its end."""
    if any(map(str.strip, row[len(names) :])):
        fix = "Put quotes round a cell that holds the separator."
    elif any(map(str.strip, names[len(row) :])):
        fix = "If the file was cut off, copy it again or delete that line."
    else:
        return (row + [""] * len(names))[: len(names)]
    raise SparringError(f"The header has {len(names)} cells, but line {line} has {len(row)}. {fix}")


def _is_bare(name: str) -> bool:
    return not re.search(r'[,;\t|"\r\n]', name)


def _marked_as_text(text: str, header: _Header) -> set[str]:
    """The names that are quoted without need, in a header where others are not."""
    line = re.split("[\r\n]", text[:100_000], maxsplit=1)[0].split(header.separator)
    bare = [name for name in header.names if name and _is_bare(name)]
    return {name for name in bare if f'"{name}"' in line} if set(bare).intersection(line) else set()


def _decimal_mark(columns: list[cells.Column], separator: str) -> str | None:
    """Where commas do not separate the cells, the numbers have to show it."""
    if separator == ",":
        return "."
    shown = [marks.pop() for column in columns if len(marks := cells.decimal_marks(column)) == 1]
    if len(set(shown)) == 1:
        return shown[0]
    return None if shown or separator == ";" else "."


def _to_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return f"'{value}" if isinstance(value, str) and (not value or value.startswith(_ESCAPED)) else value


def _from_cells(column: pa.ChunkedArray, marked: bool) -> pa.ChunkedArray:
    column = pc.if_else(pc.equal(column, ""), None, column)
    if not pc.any(pc.starts_with(column, "'")).as_py():
        return column
    return pc.replace_substring_regex(column, r"^'([-=+@\t\r']" + ("|$)" if marked else ")"), r"\1", max_replacements=1)
