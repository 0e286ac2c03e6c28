"""Reads and writes CSV and TSV, and finds the header and the notes in a spreadsheet's export."""

import csv
import io
import json
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate, islice
from operator import xor
from typing import Any, NamedTuple, TextIO

import pyarrow as pa
import pyarrow.compute as pc

from sparring.core.errors import SparringError
from sparring.tables import cells
from sparring.tables.schema import TYPES, Raw, plain
from sparring.tables.summaries import is_summary_name, without_summaries

_SEPARATORS = "\t;|,"  # a tie goes to the first, as the comma is the likeliest to be part of a cell
_NO_SEPARATOR = "\x1f"  # of a table with one column
_RULE = r"[\s:]*---[\s:-]*"  # below the header of a Markdown table
_SNIFFED = 20_000  # characters
_HEAD_ROWS = 40  # the header is looked for in these
_BATCH_ROWS = 4096
# A spreadsheet runs a cell that starts with one of these, even after spaces. A leading apostrophe keeps it text.
_ESCAPED = ("=", "+", "-", "@", "\t", "\r", "'")
_ESCAPE = r"^'( *[-=+@\t\r'])"


class _Header(NamedTuple):
    separator: str
    row: int
    names: list[str]
    titles: list[str]


class _Row(NamedTuple):
    line: int
    cells: list[str]
    after_blank: bool


def write(table: pa.Table, file: TextIO, separator: str) -> None:
    """Write a table, with the names of text columns quoted. Others ignore that, and `read` keeps "4" as text."""
    names = [
        '"' + _to_cell(name).replace('"', '""') + '"' if cells.is_text(column) or not _is_bare(name) else _to_cell(name)
        for name, column in zip(table.column_names, table.columns, strict=True)
    ]
    file.write(separator.join(names) + "\r\n")
    writer = csv.writer(file, delimiter=separator)
    for batch in table.to_batches(_BATCH_ROWS):
        writer.writerows(zip(*(map(_to_cell, column.to_pylist()) for column in batch.columns), strict=True))


def read(text: str, expected: Collection[str]) -> Raw:
    """The table below any title rows. `expected` are names that its header may have."""
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))  # a cell can hold a long chat
    wanted = {plain(name) for name in expected}
    header = _find_header(text, _separator(text, wanted), wanted)
    names = [re.sub(_ESCAPE, r"\1", name.strip()) for name in header.names]
    notes: list[_Row] = []
    rows = _fitted(_without_notes(_rows(text, header), notes), names, ends_whole=text.endswith(("\n", "\r")))
    batches, lines = [], []
    while batch := list(islice(rows, _BATCH_ROWS)):
        batches.append([pa.array(column, pa.string()) for column in zip(*(row.cells for row in batch), strict=True)])
        lines += [row.line for row in batch]
    columns = [pa.chunked_array([batch[index] for batch in batches], pa.string()) for index in range(len(names))]
    marked = _marked_as_text(text, header)
    kept = [
        (name or f"column_{index + 1}", _from_cells(column, name in marked))
        for index, (name, column) in enumerate(zip(names, columns, strict=True))
        if name or pc.any(pc.not_equal(pc.utf8_trim_whitespace(column), "")).as_py()
    ]
    table = pa.table([column for _, column in kept], names=[name for name, _ in kept])
    numeric = [column for name, column in kept if name not in marked and TYPES.get(plain(name)) in (None, "number")]
    decimal = _decimal_mark(numeric, header.separator)
    captions = [*header.titles, *(note.cells[0] for note in notes)]
    return Raw(without_summaries(table, decimal, lines), set(table.column_names) - marked, decimal, captions=captions)


def _reader(text: str, separator: str, *, spaced: bool, strict: bool = False) -> Any:
    return csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=spaced, strict=strict)


def _separator(text: str, wanted: Collection[str]) -> str:
    """The sniffer chooses among the separators on the line that has most of the names which we know."""
    lines = re.split(r"\r\n?|\n", text[:_SNIFFED], maxsplit=_HEAD_ROWS)
    in_cell = accumulate((line.count('"') % 2 for line in lines), xor, initial=0)
    rows = [
        [] if quoted else re.split(f"[{_SEPARATORS}]", line.replace('"', ""))
        for line, quoted in zip(lines[:_HEAD_ROWS], in_cell, strict=False)
    ]
    named = [_names_in(row, wanted) for row in rows]
    start = max(range(len(rows)), key=lambda index: (named[index], any(named[index]) and len(rows[index]) > 1))
    sample = "\n".join(lines[start:])
    offered = [separator for separator in _SEPARATORS if separator in (lines[start] if any(named[start]) else sample)]
    if len(offered) < 2:
        return offered[0] if offered else _NO_SEPARATOR
    from clevercsv.consistency import ConsistencyDetector  # slow to import, and most files leave no choice
    from clevercsv.dialect import SimpleDialect

    dialects = {SimpleDialect(separator, '"', ""): separator for separator in offered}
    scores = ConsistencyDetector().compute_consistency_scores(sample.replace("\0", ""), list(dialects))
    return min((dialects[best] for best in ConsistencyDetector.get_best_dialects(scores)), key=_SEPARATORS.index)


def _names_in(row: Sequence[str], wanted: Collection[str]) -> tuple[int, int]:
    """How many cells are names that the caller wants, and how many are ours. A title may be one of ours."""
    names = {plain(cell) for cell in row if len(cell) < 100} - {""}
    return len(names.intersection(wanted)), len(names.intersection(TYPES)) if len(names) > 1 else 0


def _find_header(text: str, separator: str, wanted: Collection[str]) -> _Header:
    """The first full row, unless another looks more like a header: one above it, or one that has known names."""
    rows = list(islice(_reader(text[:1_000_000], separator, spaced=True), _HEAD_ROWS))
    filled = [[cell.strip() for cell in row if cell.strip()] for row in rows]
    widths = [(sum(bool(cell.strip()) for cell in row[1:]), bool(own)) for row, own in zip(rows, filled, strict=True)]
    full = widths.index(max(widths))  # the first column may go without a name

    def is_words(index: int) -> bool:
        return len(filled[index]) > 1 and not any(re.fullmatch(r"[-+]?[\d.,]+ ?%?", cell) for cell in filled[index])

    def starts_anew(index: int) -> bool:
        """As a header does below rows such as `Game,kuhn`."""
        named = _names_in(filled[index], wanted)
        distinct = len(set(filled[index])) == len(filled[index])
        return is_words(index) and distinct and (max(named) > 1 or (any(named) and not filled[index - 1]))

    def merit(index: int) -> tuple[tuple[int, int], bool, int]:
        """A row of numbers gains nothing by being wider, as it may be data with a separator too many."""
        width = len(filled[index])
        return _names_in(filled[index], wanted), is_words(index), width if is_words(index) else min(width, 2)

    candidates = [index for index in range(len(rows)) if filled[index] and (index <= full or starts_anew(index))]
    index = max(candidates, key=merit, default=0)
    return _Header(separator, index, rows[index], [" ".join(row) for row in filled[:index] if row])


def _rows(text: str, header: _Header) -> Iterator[_Row]:
    """The rows below the header that are neither blank nor the header again, as in files that were joined."""
    # Spaces after a separator are layout if the header has them too. Otherwise they belong to the text.
    as_written: list[str] = next(
        islice(_reader(text[:1_000_000], header.separator, spaced=False), header.row, None), []
    )
    reader = _reader(text, header.separator, spaced=as_written != header.names, strict=True)
    line, apart = 1, False
    try:
        for index, row in enumerate(reader):
            blank = not any(map(str.strip, row))
            ruled = index == header.row + 1 and header.separator == "|" and re.fullmatch(_RULE, "".join(row))
            if index > header.row and not blank and not ruled and (row != header.names or len(row) == 1):
                yield _Row(line, row, apart)
            line, apart = reader.line_num + 1, blank
    except csv.Error as error:
        raise SparringError(
            f"The row that starts on line {line} has a quote that is not closed where its cell ends. "
            "If the file was cut off, copy it again or delete that row."
        ) from error


def _without_notes(rows: Iterable[_Row], notes: list[_Row]) -> Iterator[_Row]:
    """Notes stand below a table, after a blank row, and fill the first column alone where no row of it does.

    They are left in `notes`.
    """
    wide_rows, narrow_rows = 0, 0
    for row in rows:
        is_wide = any(map(str.strip, row.cells[1:]))
        if not is_wide and wide_rows and not narrow_rows and (notes or row.after_blank):
            notes.append(row)
            continue
        wide_rows, narrow_rows = wide_rows + is_wide, narrow_rows + len(notes) + (not is_wide)
        yield from notes
        yield row
        notes.clear()
    if notes:
        note = f"Line {notes[0].line} ({notes[0].cells[0]!r:.40}) is a note below the table, and is left out"
        logging.getLogger(__name__).warning(f"{note}{' with all that follows' if notes[1:] else ''}.")


def _fitted(rows: Iterable[_Row], names: Sequence[str], *, ends_whole: bool) -> Iterator[_Row]:
    """A row may leave off its last cells, unless that points to a broken line or to a file that was cut."""
    first_short = row = None
    for row in rows:
        if len(row.cells) == len(names):
            yield row
            continue
        if any(map(str.strip, row.cells[len(names) :])):
            raise _misfit(row, names, "Put quotes round a cell that holds the separator.")
        if any(map(str.strip, names[len(row.cells) :])):
            if len(row.cells) == 1 and not is_summary_name(row.cells[0]):
                raise _misfit(row, names, "It may be a note, a cell with a line break that needs quotes, or cut off.")
            first_short = first_short or row
        yield row._replace(cells=(row.cells + [""] * len(names))[: len(names)])
    if first_short and first_short is row and not ends_whole:
        raise _misfit(first_short, names, "If the file was cut off, copy it again or delete that line.")


def _misfit(row: _Row, names: Sequence[str], fix: str) -> SparringError:
    return SparringError(f"The header has {len(names)} cells, but line {row.line} has {len(row.cells)}. {fix}")


def _is_bare(name: str) -> bool:
    return not re.search(r'[,;\t|"\r\n]', name)


def _marked_as_text(text: str, header: _Header) -> set[str]:
    """The names that are quoted without need, in a header where others are not."""
    line = re.split("[\r\n]", text[:100_000], maxsplit=1)[0].split(header.separator)
    bare = [name for name in header.names if name and _is_bare(name)]
    return {name for name in bare if f'"{name}"' in line} if set(bare).intersection(line) else set()


def _decimal_mark(columns: list[cells.Array], separator: str) -> str | None:
    """Where commas do not separate the cells, the numbers have to show it."""
    if separator == ",":
        return "."
    shown = [marks.pop() for marks in map(cells.decimal_marks, columns) if len(marks) == 1]
    if len(set(shown)) == 1:
        return shown[0]
    return None if shown or separator == ";" else "."


def _to_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return f"'{value}" if isinstance(value, str) and (not value or value.lstrip(" ").startswith(_ESCAPED)) else value


def _from_cells(column: pa.ChunkedArray, marked: bool) -> pa.ChunkedArray:
    column = pc.if_else(pc.equal(column, ""), None, column)
    if not pc.any(pc.starts_with(column, "'")).as_py():
        return column
    return pc.replace_substring_regex(column, _ESCAPE + ("|^'$" if marked else ""), r"\1", max_replacements=1)
