"""The base of the step and result tables: an Arrow table whose columns are read as NumPy arrays."""

from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparring.core.errors import SparringError, listed
from sparring.results import Result, Rows
from sparring.tables import cells, io
from sparring.tables.schema import clean

if TYPE_CHECKING:
    import pandas

Ints = NDArray[np.int64]
Floats = NDArray[np.floating[Any]]
_SPARSEST = 2  # possible keys for each row
_NAMED_COLUMNS = 12  # in a repr


class Table(Result):
    """An immutable table. Columns that it does not know are kept.

    It is made from an Arrow table, a pandas or Polars frame, a list of rows or a dict of columns.
    """

    required: ClassVar[tuple[str, ...]] = ()

    def __init__(self, data: Any) -> None:
        data = io.from_polars(data)
        try:
            self.arrow: pa.Table = from_rows(data) if isinstance(data, Sequence) else pa.table(data)
        except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
            raise SparringError(f"Cannot make a table of this data: {error}.") from error
        self._codes: dict[tuple[str, ...], Ints] = {}
        self.require(*self.required)
        self._validate()

    @classmethod
    def read(cls, path: str | Path) -> Self:
        """Read a Parquet, JSON Lines or CSV file."""
        raw = io.load(Path(path))
        with io.naming(Path(path)):
            return cls(clean(raw, {}, ()))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """The rows of all parts. A column that a part lacks is null there."""
        if len(parts) == 1:
            return parts[0]
        as_json = {name for part in parts for name in part.arrow.column_names if cells.is_json(part.arrow[name])}
        for name in as_json:
            parts = [
                part.with_columns({name: cells.json_array(cells.unpadded(part.arrow[name]))}) if name in part else part
                for part in parts
            ]
        return parts[0]._like(pa.concat_tables([part.arrow for part in parts], promote_options="permissive"))

    def write(self, path: str | Path, *, force: bool = False, compact: bool = True) -> None:
        """Write a Parquet, JSON Lines or CSV file, atomically. `compact=False` repeats a conversation on each row."""
        io.write(self.arrow, Path(path), force=force, compact=compact)

    def __len__(self) -> int:
        return self.arrow.num_rows

    def __contains__(self, column: str) -> bool:
        return bool(self.arrow.schema.get_all_field_indices(column))

    def __getitem__(self, column: str) -> NDArray[Any]:
        """A column as a NumPy array. `column in table` says whether it is there, and `table.arrow` has them all."""
        self.require(column)
        values = self.arrow[column]
        return np.fromiter(values.to_pylist(), object) if cells.is_json(values) else values.to_numpy()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} rows: {listed(self.arrow.column_names, _NAMED_COLUMNS)})"

    def to_pandas(self) -> "pandas.DataFrame":
        """Its rows as a data frame. Needs the extra `plots`."""
        frame = super().to_pandas()
        for name in self.arrow.column_names:
            if cells.is_json(self.arrow[name]):
                frame[name] = self[name]
        return frame

    def rows(self) -> list[dict[str, Any]]:
        """A dict for each row."""
        return self.arrow.to_pylist()

    def require(self, *columns: str) -> None:
        for column in columns:
            if column not in self:
                present = ", ".join(self.arrow.column_names) or "none"
                raise SparringError(f"The table has no column {column!r}. Its columns: {present}.")

    def take(self, rows: NDArray[Any]) -> Self:
        """The rows at these indices, or where this mask is true."""
        rows = np.asarray(rows)
        if rows.dtype == bool and rows.all():
            return self
        return self._like(self.arrow.filter(rows) if rows.dtype == bool else self.arrow.take(rows))

    def slice(self, start: int, stop: int) -> Self:
        return self._like(self.arrow.slice(start, stop - start))

    def with_columns(self, columns: Mapping[str, Any]) -> Self:
        """A copy with these columns added or replaced."""
        table = self._like(pa.table({name: self.arrow[name] for name in self.arrow.column_names} | dict(columns)))
        table._codes = {key: codes for key, codes in self._codes.items() if columns.keys().isdisjoint(key)}
        return table

    def without(self, *columns: str) -> Self:
        present = [column for column in columns if column in self]
        return self._like(self.arrow.drop_columns(present)) if present else self

    def ids(self, *columns: str) -> Ints:
        """Number the distinct keys 0, 1, ... by first appearance. An absent column counts as constant."""
        key = tuple(column for column in columns if column in self)
        if key not in self._codes:
            if len(key) > 1:
                codes = combine(self.ids(*key[:-1]), self.ids(key[-1]))
            else:
                codes = _encode(self.arrow[key[0]].combine_chunks()) if key else np.zeros(len(self), np.int64)
            codes.flags.writeable = False
            self._codes[key] = codes
        return self._codes[key]

    def _rows(self) -> Rows:
        return self.arrow

    def _validate(self) -> None:
        """Raise if the content breaks the table's contract."""

    def _like(self, arrow: pa.Table) -> Self:
        table = object.__new__(type(self))
        table.arrow, table._codes = arrow, {}
        return table


def from_rows(rows: Sequence[Mapping[str, Any]]) -> pa.Table:
    """A table with every key that any row has (Arrow alone would look at the first row only)."""
    names = dict.fromkeys(chain.from_iterable(rows))
    return pa.table({name: [row.get(name) for row in rows] for name in names})


def combine(first: Ints, second: Ints) -> Ints:
    """Number the distinct pairs of two arrays of ids 0, 1, ... by first appearance."""
    width = int(second.max(initial=0)) + 1
    if width * int(first.max(initial=0)) > _SPARSEST * len(first):
        owner = np.empty(width, np.int64)
        owner[second] = first
        if (owner[second] == first).all():  # as where no episode id is in two groups
            return _number(second)
    return _number(first * width + second)


def first_rows(ids: Ints) -> Ints:
    """The first row of each id, for ids numbered by first appearance."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(ids), prepend=-1))


def _number(keys: Ints) -> Ints:
    """Number whole numbers by first appearance. Where they lie close together, a plain array beats hashing."""
    low, high = (int(keys.min()), int(keys.max())) if len(keys) else (0, 0)
    span = high - low + 1
    if span > _SPARSEST * len(keys):
        return pa.array(keys).dictionary_encode().indices.to_numpy().astype(np.int64)
    keys, first = keys - low if low else keys, np.full(span, len(keys))
    np.minimum.at(first, keys, np.arange(len(keys)))
    in_order = keys[np.sort(first[first < len(keys)])]
    first[in_order] = np.arange(len(in_order))
    return first[keys]


def _encode(column: pa.Array) -> Ints:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
        # Arrow cannot hash lists, but it can hash each list's element codes seen as one byte string.
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]) * 8
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(_encode(column.flatten()))]
        column = pa.Array.from_buffers(pa.large_binary(), len(column), buffers)
    if cells.is_nested(column):
        column = pa.array([repr(value) for value in column.to_pylist()], pa.large_string())
    if pa.types.is_signed_integer(column.type) and not column.null_count:
        return _number(column.to_numpy().astype(np.int64, copy=False))
    if pa.types.is_null(column.type):
        return np.zeros(len(column), np.int64)
    return column.dictionary_encode(null_encoding="encode").indices.to_numpy().astype(np.int64)


def sum_by(ids: Ints, values: np.ndarray, size: int = 0) -> Floats:
    """One sum for each id, and at least `size` of them."""
    return np.bincount(ids.ravel(), values.ravel(), size).astype(np.float64, copy=False)
