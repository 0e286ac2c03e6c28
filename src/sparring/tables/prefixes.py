"""Prefix compression, so that a conversation is stored once although each of its rows repeats the turns before it.

In a file, a column X that grows from turn to turn is split. A row's X is the first `X_kept` items or characters of the
X in the same agent's row at `previous_turn`, followed by `X_added`. Rows refer to each other by episode, agent and
turn, so another tool may sort them, or drop whole episodes. `X_added_length` shows an edit that would shift later rows.
"""

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sparring.core.errors import SparringError
from sparring.core.io import check_version
from sparring.tables import cells
from sparring.tables.cells import Array
from sparring.tables.schema import COLUMNS, Raw, check_distinct, plain

GROWING_LISTS = ("messages", "prompt_tokens")
GROWING = (*GROWING_LISTS, "observation", "view")
VERSION = 2  # of the tables' format, which is 1 without prefix compression
VERSION_COLUMN = "sparring_version"  # of a compressed table, since text files have no metadata
_PREVIOUS_TURN = "previous_turn"
_PARTS = ("kept", "added", "added_length")
_OURS = {_PREVIOUS_TURN, *(f"{name}_{part}" for name in GROWING for part in _PARTS)}
_TRAJECTORY = ("group", "episode", "agent")
_READ = {*_OURS, *GROWING, *_TRAJECTORY, "turn"}  # in any spelling, as a spreadsheet may change a header
# Whole cells suit every other tool, so a column is split only where the past is this many times what is new,
_SPLIT_RATIO = 3
_SHORT_TEXT = 256  # and, for text, where the mean cell has more bytes than this.
_SHARE_RATIO = 16  # sharing memory costs a chunk for each row, which only long conversations repay

Cell = Any  # text, a Python list or an Arrow array


def compressed(table: pa.Table, names: Collection[str]) -> pa.Table:
    """The table with each of these columns split that grows from turn to turn."""
    present = table.column_names
    mistakable = any(name in _OURS or (name not in _READ and plain(name) in _READ) for name in present)
    if mistakable or VERSION_COLUMN in present or not {"episode", "turn"}.issubset(present):
        return table
    long = [name for name in names if name in present and _may_grow(name, table[name], table["turn"])]
    if not long:
        return table
    trajectories = _trajectories(table)
    if any(len({*rows.values()}) < len(rows) for rows in trajectories):  # rows could not refer to each other
        return table
    for name in long:
        if parts := _split(table[name], trajectories):
            place = table.column_names.index(name)
            table = table.remove_column(place)
            for offset, (part, column) in enumerate(zip(_PARTS, parts, strict=True)):
                table = table.add_column(place + offset, f"{name}_{part}", column)
    if table.column_names == present:
        return table
    previous = {row: earlier for rows in trajectories for earlier, row in pairwise(rows)}
    earlier_rows = pa.array([previous.get(row) for row in range(len(table))], pa.int64())
    table = table.append_column(_PREVIOUS_TURN, table["turn"].take(earlier_rows))
    return table.append_column(VERSION_COLUMN, pa.repeat(VERSION, len(table)))


def expanded(raw: Raw) -> Raw:
    """The inverse of `compressed`, for a table from any kind of file. Other tables are returned as they are."""
    version, present = version_of(raw.table), set(map(plain, raw.table.column_names))
    if version:
        check_version("The table", {"version": version}, VERSION)
        raw = replace(raw, table=raw.table.drop_columns(VERSION_COLUMN), untyped=set(raw.untyped) - {VERSION_COLUMN})
    telling = 2 if version else 3  # without our version, two such columns are likelier the user's own
    names = [name for name in GROWING if len({f"{name}_kept", f"{name}_added", _PREVIOUS_TURN} & present) >= telling]
    if not names:
        return raw
    missing = {"turn", _PREVIOUS_TURN, *(f"{name}_{part}" for name in names for part in _PARTS)} - present
    if missing:
        raise SparringError(f"The column {min(missing)!r} is missing, so the rows' {names[0]} cannot be put together.")
    spelt = {name: plain(name) if plain(name) in _READ else name for name in raw.table.column_names}
    table = raw.table.rename_columns([spelt[name] for name in raw.table.column_names])
    check_distinct(table.column_names)
    raw = replace(raw, table=table, untyped={spelt[name] for name in raw.untyped})
    links = list(_links(table, raw.decimal))
    for name in names:
        if name in table.column_names:
            table = table.drop_columns(name)
        table = table.set_column(table.column_names.index(f"{name}_added"), name, _joined(raw, name, links))
        table = table.drop_columns([f"{name}_kept", f"{name}_added_length"])
    untyped = set(raw.untyped).intersection(table.column_names) - {_PREVIOUS_TURN, *names}
    return replace(raw, table=table.drop_columns(_PREVIOUS_TURN), untyped=untyped)


def version_of(table: pa.Table) -> int | None:
    """The version that the rows state. A column of that name that holds anything else is the user's own."""
    column = table[VERSION_COLUMN] if table.column_names.count(VERSION_COLUMN) == 1 else pa.nulls(0)
    stated = {str(value).removesuffix(".0") for value in column.drop_null().to_pylist()} - {"nan"}
    return max(map(int, stated), default=None) if all(x.isdecimal() and int(x) > 1 for x in stated) else None


def shared_lists(lists: Sequence[Sequence[Any] | None], trajectories: Sequence[Hashable]) -> Array | None:
    """A list column in which a row shares its memory with the later rows that extend it. None if that saves little.

    Args:
        lists: Each row's list, in the order of play.
        trajectories: For each row, a key of its agent and episode.
    """
    if max(len(items or ()) for items in lists) < _SHARE_RATIO:
        return None
    longest: list[Sequence[Any]] = []  # each of the lists is a prefix of one of these
    latest: dict[Hashable, int] = {}
    sources: dict[int, int] = {}
    for row, (items, trajectory) in enumerate(zip(lists, trajectories, strict=True)):
        if items is None:
            continue
        source = latest.get(trajectory)
        if source is None or items[: len(longest[source])] != longest[source]:
            source = latest[trajectory] = len(longest)
            longest.append(items)
        longest[source], sources[row] = items, source
    if sum(len(items or ()) for items in lists) < _SHARE_RATIO * sum(map(len, longest)):
        return None
    stored = pa.array(longest)
    return pa.chunked_array(
        pa.nulls(1, stored.type) if items is None else _one_row(stored[sources[row]].values[: len(items)], stored.type)
        for row, items in enumerate(lists)
    )


def _common_length(first: Cell, second: Cell) -> int:
    """The length of the longest common prefix, by bisection. Most often it is the whole of the shorter one."""

    def agree(start: int, stop: int) -> bool:
        part, other = first[start:stop], second[start:stop]
        return part.equals(other) if isinstance(part, pa.Array) else part == other

    low, high = 0, min(len(first), len(second))
    if agree(low, high):
        return high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if agree(low, middle) else (low, middle)
    return low


def _may_grow(name: str, column: Array, turns: Array) -> bool:
    """A bound from the cells' lengths alone, which spares most tables the comparison of their cells."""
    if not (cells.is_text(column) or (name in GROWING_LISTS and _is_list(column))):
        return name in GROWING_LISTS and _is_json_lists(column)
    lengths = pc.list_value_length(column) if _is_list(column) else pc.binary_length(column)
    mean, least = pc.mean(lengths).as_py() or 0, pc.min(lengths).as_py() or 0
    if cells.is_text(column) and mean <= _SHORT_TEXT:
        return False
    # A trajectory has at most one row for each turn, and all of its longest cell has been new once.
    return (mean - least) * len(pc.unique(turns)) > _SPLIT_RATIO * mean


def _is_list(column: Array) -> bool:
    return isinstance(column.type, pa.ListType | pa.LargeListType)


def _is_json_lists(column: Array) -> bool:
    return cells.is_json(column) and all(text.value.as_py().startswith("[") for text in column if text.is_valid)


def _trajectories(table: pa.Table, decimal: str | None = ".") -> list[dict[int, float]]:
    """For each agent in each episode, its rows and their turns, in the order of play."""
    ids = [table[name].to_pylist() for name in _TRAJECTORY if name in table.column_names]
    turns = _numbers(table, "turn", decimal)
    found: dict[str, dict[int, float]] = {}
    for turn, row in sorted((turn, row) for row, turn in enumerate(turns) if turn is not None):
        found.setdefault(repr([column[row] for column in ids]), {})[row] = turn
    return [*found.values(), *({row: 0.0} for row, turn in enumerate(turns) if turn is None)]


def _split(column: Array, trajectories: Sequence[dict[int, float]]) -> tuple[Array, ...] | None:
    """The columns of `_PARTS`, or None if the cells hardly grow. A constant opening is no growth."""
    scalars = list(column)
    kept: list[int | None] = [None] * len(column)
    added: list[Cell] = [None] * len(column)
    past = new = 0
    for rows in trajectories:
        earlier, opening = None, 0
        for row in rows:
            cell = _cell(scalars[row])
            if cell is not None:
                kept[row] = length = 0 if earlier is None else _common_length(earlier, cell)
                added[row] = cell[length:]
                opening = opening or len(cell)
                past, new = past + max(length - opening, 0), new + len(cell) - length
            earlier = cell
    if past <= _SPLIT_RATIO * new:
        return None
    lengths = [None if cell is None else len(cell) for cell in added]
    return pa.array(kept, pa.int64()), _column(added, column), pa.array(lengths, pa.int64())


def _links(table: pa.Table, decimal: str | None) -> Iterator[tuple[int, int | None]]:
    """Each row, with the row that it refers to, which has been yielded before it. None if that is not there."""
    previous_turns = _numbers(table, _PREVIOUS_TURN, decimal)
    for rows in _trajectories(table, decimal):
        by_turn: dict[float | None, int] = {}
        for row, turn in rows.items():
            yield row, by_turn.get(previous_turns[row])
            if by_turn.setdefault(turn, row) != row:
                raise SparringError(
                    f"Rows {by_turn[turn] + 1} and {row + 1} have the same episode, agent and turn, so the rows that "
                    "continue their conversations cannot be read. Delete one, or give the episodes different ids."
                )


def _joined(raw: Raw, name: str, links: Sequence[tuple[int, int | None]]) -> Array:
    """The whole cells of a split column."""
    kept, lengths = (_numbers(raw.table, f"{name}_{part}", raw.decimal) for part in ("kept", "added_length"))
    added = _read_cells(raw, name, f"{name}_added")
    if name in raw.table.column_names:  # files were joined, and some had whole cells
        each = zip(_read_cells(raw, name, name).to_pylist(), added.to_pylist(), lengths, strict=True)
        added = cells.array([unsplit if length is None else rest for unsplit, rest, length in each])
    if not (cells.is_text(added) or _is_list(added) or _is_json_lists(added) or added.null_count == len(added)):
        raise SparringError(f"The column '{name}_added' must hold either text or lists.")
    whole = [_cell(scalar) for scalar in added]
    for row, earlier in links:
        start, rest = None if earlier is None else whole[earlier], whole[row]
        if kept[row] is None and lengths[row] is None:
            continue
        if lengths[row] == 0 and rest == "'":  # empty text in CSV, which is not decoded once a tool unquotes the header
            whole[row] = rest = ""
        if kept[row] is None or lengths[row] != len(rest or ()):
            raise SparringError(
                f"The {name}_added or {name}_kept of row {row + 1} was changed, which would shift the rows after it. "
                "Edit the rows that Steps.read gives, which are complete."
            )
        if not kept[row]:
            continue
        if start is None or kept[row] not in range(len(start) + 1):
            raise SparringError(
                f"Row {row + 1} continues the {name} of an earlier row, which is missing or was changed. "
                "Keep whole episodes, or filter the rows that Steps.read gives, which are complete."
            )
        start = start[: int(kept[row])]
        if rest is None:  # other tools take empty text for a missing value
            whole[row] = start
        else:
            whole[row] = pa.concat_arrays([start, rest]) if isinstance(start, pa.Array) else start + rest
    return _column(whole, added)


def _cell(scalar: pa.Scalar) -> Cell:
    """A list stays in Arrow, where slices cost nothing."""
    return scalar.values if isinstance(scalar, pa.ListScalar) else scalar.as_py()


def _column(values: Sequence[Cell], like: Array) -> Array:
    if cells.is_json(like):
        return cells.json_array(values)
    if not _is_list(like):
        return pa.array(values, like.type)
    rows = [pa.nulls(1, like.type) if items is None else _one_row(items, like.type) for items in values]
    return cells.combined(pa.chunked_array(rows, like.type))


def _one_row(items: pa.Array, list_type: pa.DataType) -> pa.Array:
    """Without a copy."""
    array_class = pa.LargeListArray if pa.types.is_large_list(list_type) else pa.ListArray
    return array_class.from_arrays([0, len(items)], items, list_type)


def _numbers(table: pa.Table, name: str, decimal: str | None) -> list[Any]:
    """None for NaN too, as which pandas holds a missing number."""
    values = cells.numbers(name, cells.plain_typed(table[name]), decimal).to_pylist()
    return [value if value == value else None for value in values]


def _read_cells(raw: Raw, name: str, stored: str) -> Array:
    """A column that holds all or part of `name`. In CSV a list is JSON text."""
    column = cells.plain_typed(raw.table[stored])
    if stored in raw.untyped and COLUMNS[name].type != "text":
        return cells.lists(stored, column)
    return column
