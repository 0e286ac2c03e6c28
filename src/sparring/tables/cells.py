"""Parses columns of text as numbers, flags or lists, and holds values of mixed shapes as JSON."""

import ast
import json
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparring.core.errors import SparringError
from sparring.core.limits import NESTING, nests_deeper

Array = Any  # an Arrow array, chunked or not

MISSING = ("", "na", "n/a", "#n/a", "null", "none")
_TRUE, _FALSE = ("true", "t", "yes", "y", "1", "1.0"), ("false", "f", "no", "n", "0", "0.0")
_OTHER_MARK = {".": ",", ",": "."}
_NUMBER = {
    mark: rf"^[+-]?(((\d+|[1-9]\d?\d?([{other} ]\d\d\d)+)([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?|nan|inf|infinity)$"
    for mark, other in _OTHER_MARK.items()
}
_INTEGER = r"^(0|-?[1-9]\d{0,17})$"
_CODE = r"^\s*(0\d|\+\d+$|-?\d{19,}$)"  # spelt like a number, but a number would lose some of it


class _TooDeep(ValueError):
    """A ValueError, since text that only looks like a list must stay text."""


class _JsonScalar(pa.ExtensionScalar):
    def as_py(self, **options: Any) -> Any:
        return None if self.value is None else json.loads(self.value.as_py())


class _JsonType(pa.ExtensionType):
    """Lists and objects that no Arrow type holds as they are. They are stored as JSON, and come back as values."""

    def __init__(self, storage_type: Any) -> None:
        super().__init__(storage_type, "sparring.json")

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: Any, serialized: bytes) -> "_JsonType":
        return cls(storage_type)  # Polars gives it back with another kind of string

    def __arrow_ext_scalar_class__(self) -> type:
        return _JsonScalar

    def __hash__(self) -> int:
        return hash(self.extension_name)


_JSON = _JsonType(pa.string())
pa.register_extension_type(_JSON)


def array(values: Sequence[Any]) -> Array:
    """Python values as a column that gives them back. Only where text, numbers and flags mix do all become text."""
    with suppress(pa.ArrowException, OverflowError, TypeError, UnicodeError):
        column = pa.array(values)
        if _holds_exactly(column, values):
            return column
    return json_array(values) if any(isinstance(value, list | dict) for value in values) else as_json(values)


def json_array(values: Iterable[Any]) -> Array:
    return _JSON.wrap_array(as_json([None if value is None else _dumped(value) for value in values]))


def _holds_exactly(column: Array, values: Sequence[Any]) -> bool:
    """Arrow gives each object the keys of all others, and turns 2 into 2.0. Parquet needs an object to have keys.

    Objects with a null are not held either, so that a null in one of Arrow's always stands for an absent key.
    """
    if "struct<" not in str(column.type):  # beside lists, it would take text for a list of letters
        return not pa.types.is_list(column.type) or not any(isinstance(value, str) for value in values)
    stored = (scalar.as_py() for scalar in column)
    return "struct<>" not in str(column.type) and all(
        _dumped(held) == _dumped(value) and held == _without_nulls(held)
        for held, value in zip(stored, values, strict=True)
    )


def unpadded(column: Array) -> list[Any]:
    """A column's values without the keys that Arrow has added."""
    values = column.to_pylist()
    return _without_nulls(values) if "struct<" in str(column.type) else values


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value


def _dumped(value: Any) -> str:
    """A value as JSON. Frames hold lists as NumPy's arrays."""
    return json.dumps(value, ensure_ascii=False, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))


def as_json(values: Iterable[Any]) -> Array:
    texts = (x if x is None or isinstance(x, str) else _dumped(x) for x in values)
    # A reply that was cut in the middle of an emoji holds half a character, which UTF-8 cannot store.
    return pa.array([text and text.encode(errors="replace").decode() for text in texts], pa.string())


def plain_typed(column: Array) -> Array:
    """A column without dictionary encoding or string views, which few of Arrow's functions take."""
    if pa.types.is_dictionary(column.type):
        values = column.combine_chunks()
        column = plain_typed(values.dictionary).take(values.indices)
    return column.cast(pa.large_string()) if column.type == pa.string_view() else column


def combined(column: pa.ChunkedArray) -> Array:
    """In one chunk, from which rows are taken fastest, unless that would pass Arrow's limit of 2 GB."""
    return column.combine_chunks() if column.nbytes < 2**31 else column


def is_text(column: Array) -> bool:
    return column.type in (pa.string(), pa.large_string())


def is_json(column: Array) -> bool:
    return isinstance(column.type, _JsonType)


def is_nested(column: Array) -> bool:
    return pa.types.is_nested(column.type) or is_json(column)


def decimal_marks(column: Array) -> set[str]:
    """The decimal marks with which every cell is a number."""
    text = _tidy(column)
    return {mark for mark, pattern in _NUMBER.items() if _all_match(text, pattern)}


def numbers(name: str, column: Array, decimal: str | None = ".") -> Array:
    """A column as numbers. `decimal` is the file's decimal mark, if known, for a column that does not show its own."""
    if is_nested(column) or pa.types.is_temporal(column.type):
        held = "lists or objects" if is_nested(column) else column.type
        raise SparringError(f"The column {name!r} must hold numbers, not {held}.")
    return _parsed(name, column, decimal) if is_text(column) else column


def _parsed(name: str, column: Array, decimal: str | None) -> Array:
    text = _tidy(column)
    if _all_match(text, _INTEGER):
        return text.cast(pa.int64())
    if _all_match(text, "^(true|false|yes|no)$"):  # success as a reward
        return flags(name, text).cast(pa.int64())
    if decimal == ".":
        with suppress(pa.ArrowInvalid):  # the usual case, which needs none of the work below
            return text.cast(pa.float64())
    misfits = {mark: _misfits(text, pattern) for mark, pattern in _NUMBER.items()}
    readings = {
        mark: pc.replace_substring(pc.replace_substring_regex(text, f"[{other} ]", ""), mark, ".").cast(pa.float64())
        for mark, other in _OTHER_MARK.items()
        if not len(misfits[mark])
    }
    if not readings:
        row = min(misfits.values(), key=len)[0]
        raise SparringError(
            f"Row {row + 1} has the {name} {_shown(column, row)}, but {name!r} must hold numbers, "
            "all with the same decimal mark. Correct it."
        )
    if len(readings) == 1:
        return next(iter(readings.values()))
    # Other columns can vouch for a decimal mark, but not for a thousands mark: 1,234 stays ambiguous beside 0.5.
    ambiguous = _misfits(text, {".": "^[^,]*$", ",": "^[^.]*$", None: "^[^.,]*$"}[decimal])
    if len(ambiguous):
        row = ambiguous[0]
        raise SparringError(
            f"Row {row + 1} has the {name} {_shown(column, row)}, which could be {readings['.'][row].as_py():g} or "
            f"{readings[','][row].as_py():g}. Save the file with decimal points, commas between cells "
            "and no thousands marks."
        )
    return readings[decimal or "."]


def flags(name: str, column: Array) -> Array:
    text = _tidy(as_json(column.to_pylist()) if is_nested(column) else column.cast(pa.string()))
    misfits = _misfits(text, f"^({'|'.join(_TRUE + _FALSE)}|nan)$".replace(".", r"\."))
    if len(misfits):
        row = misfits[0]
        raise SparringError(f"Row {row + 1} has {_shown(column, row)} in the column {name!r}. Write true or false.")
    return pc.if_else(pc.equal(text, "nan"), None, pc.is_in(text, pa.array(_TRUE)))


def structure(text: str) -> Any:
    """A list or object as JSON, or in Python's spelling, which pandas uses in CSV. Raises ValueError."""
    try:
        value = ast.literal_eval(text) if text.startswith(("['", "[{'", "{'")) else json.loads(text)
    except RecursionError:
        raise _TooDeep from None
    except (SyntaxError, TypeError, MemoryError) as error:
        raise (_TooDeep if "too many nested" in str(error) else ValueError)(error) from error
    # The cell's row is a level too. Most cells are one flat list, and need no look at the limit.
    if text.count("[") + text.count("{") > 1 and nests_deeper(value, NESTING.value - 1):
        raise _TooDeep
    return value


def decoded(value: Any) -> Any:
    """A list or object, also one that is held as text."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(ValueError):
            return structure(value)
    return value


def lists(name: str, column: Array) -> Array:
    """Parse a column whose cells hold JSON."""
    values = []
    for row, text in enumerate(column.to_pylist()):
        try:
            values.append(structure(text) if text else None)
        except _TooDeep:
            raise NESTING.refusal(f"In the column {name!r}, row {row + 1} has") from None
        except ValueError as error:
            raise SparringError(
                f"Row {row + 1} has {_shown(column, row)} in the column {name!r}. Write a list as JSON, as in [1, 2]."
            ) from error
    return array(values)


def labels(column: Array) -> Array:
    """Parse a column of ids. They become integers only if all are plain ones: 7 or 7.0, but not 007 or 7.10."""
    text = pc.utf8_trim_whitespace(column)
    if _all_match(text, _INTEGER):
        return text.cast(pa.int64())
    if _all_match(text, _INTEGER.replace("$", r"(\.0)?$")):
        return pc.replace_substring(text, ".0", "").cast(pa.int64())
    return text


def folded(name: str) -> str:
    """A name without what a slip of typing changes: letter case, spaces, full stops round it and look-alike letters."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).strip(". \0")


def infer(column: Array, decimal: str | None) -> Array:
    """Infer an unknown column's type. It stays text unless every cell plainly is something else."""
    with suppress(SparringError):
        if column.null_count == len(column):
            return pa.nulls(len(column))
        if _all_match(column, r"(?i)^\s*(true|false)\s*$"):
            return flags("", column)
        if _all_match(column, r"(?s)^(\[.*\]|\{.*\})$"):
            return lists("", column)
        plain_number = rf"(?i)^\s*[-+]?(\d*[{decimal or '.'}]?\d+(e[-+]?\d+)?|nan|inf)\s*$"  # not the square "1,2"
        if _all_match(column, plain_number) and not any_match(column, _CODE):
            parsed = numbers("", column, decimal)
            if pc.count_distinct(parsed) == pc.count_distinct(column):  # versions 1.1 and 1.10 are not one
                return parsed
    return column


def _tidy(column: Array) -> Array:
    if not pc.all(pc.string_is_ascii(column), min_count=0).as_py():  # no-break spaces, full-width digits
        plain = [x and unicodedata.normalize("NFKC", x).replace("\N{MINUS SIGN}", "-") for x in column.to_pylist()]
        column = pa.array(plain, column.type)
    text = pc.ascii_lower(pc.ascii_trim_whitespace(column))
    return pc.if_else(pc.is_in(text, pa.array(MISSING)), None, text)


def _misfits(text: Array, pattern: str) -> Any:
    fits = pc.match_substring_regex(text, pattern).fill_null(True)
    return np.flatnonzero(~fits.to_numpy(zero_copy_only=False))


def _all_match(text: Array, pattern: str) -> bool:
    return not len(_misfits(text[:100], pattern)) and not len(_misfits(text, pattern))  # most fail early


def any_match(text: Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(text, pattern)).as_py())


def _shown(column: Array, row: int) -> str:
    value = repr(column[row].as_py())
    return value if len(value) < 60 else f"{value[:56]}..."
