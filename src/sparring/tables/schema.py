"""Gives a table's columns our names and types. Columns that we do not know keep their names."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparring.core.errors import SparringError, unknown
from sparring.core.limits import OverLimit
from sparring.tables import cells
from sparring.tables.cells import Column

ROW_NUMBER = "row_number"  # a source for `--column` that every table has

_NAMES = {
    "id": "episode group agent game task policy seed outcome parent_episode",
    "text": "observation next_observation action response reasoning finish_reason error",
    "number": "reward return turn tick round update parent_turn value next_value logprob ref_logprob entropy advantage "
    "greedy_return ref_return progress value_high value_switch loss_weight",
    "flag": "terminated truncated failed trained invalid switch cached",
    "list": "legal messages final_messages prompt_tokens tokens token_logprobs token_entropies token_values "
    "token_advantages ref_token_logprobs forced_tokens action_probs embedding features next_features global_features "
    "branch_values next_legal next_global_features next_prompt_tokens",
}
KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
# Any other column that does not fit its kind may be the file's own, under a name that we happen to use.
_STRICT = ("reward", "return", "turn", "terminated", "truncated", "failed")
_FLOATS = r"^\[[-+\d, ]*[.e][-+\d.e, ]*\]$"
_TERM = re.compile(r"\s*(?:(-?\d*\.?\d+)\s*\*)?\s*(.*?)\s*", re.DOTALL)


@dataclass(frozen=True)
class Raw:
    """A table as its file has it.

    Attributes:
        untyped: The columns that are text only because the file has no types.
        decimal: The file's decimal mark, or None if it does not show.
        files: The number of rows from each file, if there are several.
        captions: The title rows above the table and the notes below it.
    """

    table: pa.Table
    untyped: Collection[str] = ()
    decimal: str | None = "."
    files: Mapping[Path, int] = field(default_factory=dict)
    captions: Sequence[str] = ()


def plain(name: str) -> str:
    """A column's name without regard to case and spaces."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def clean(raw: Raw, mapping: Mapping[str, str], needs: Collection[str], *, typed: bool = True) -> pa.Table:
    """Copy the columns of `mapping` (ours to theirs), respell ours, and if `typed` give each its type."""
    names = raw.table.column_names
    check_distinct(names)
    theirs = {name: cells.plain_typed(raw.table[name]) for name in names}
    found = {name: (column, name in raw.untyped) for name, column in theirs.items()}
    for ours in (KINDS.keys() | needs) - mapping.keys() if typed else ():
        if name := _spelling(ours, names):
            found = {ours if key == name else key: value for key, value in found.items()}
    for key, source in mapping.items():
        if (ours := plain(key) if plain(key) in KINDS else key) in found and source != ours:
            found[f"original_{ours}"] = found[ours]
        found[ours] = _mapped(ours, source, theirs, raw), _spelling(source, names) in raw.untyped
    if not typed:
        return pa.table({name: _as_text_if_json(column) for name, (column, _) in found.items()})
    strict = {*_STRICT, *needs}
    table = pa.table({name: _typed(name, *found[name], raw.decimal, name in strict) for name in found})
    if raw.files and "episode" in found and "turn" not in found:
        _check_episodes_apart(table, raw.files)
    return table


def check_distinct(names: Sequence[str]) -> None:
    for name in {name for name in names if names.count(name) > 1}:
        raise SparringError(f"There are two columns named {name!r}. Rename one.")


def _as_text_if_json(column: Column) -> Column:
    return cells.as_json(column.to_pylist()) if cells.is_json(column) else column


def _check_episodes_apart(table: pa.Table, files: Mapping[Path, int]) -> None:
    """Files that each count their episodes from 0 would have them merged. With turns, `Steps` notices."""
    keys = zip(*(table[name].to_pylist() for name in ("episode", "group") if name in table.column_names), strict=True)
    homes: dict[str, Path] = {}
    for key, file in zip(keys, (file for file, size in files.items() for _ in range(size)), strict=True):
        if (home := homes.setdefault(repr(key), file)) != file:
            raise SparringError(
                f"The episode {key[0]!r} is in both {home} and {file}. If these are two episodes, give them different "
                "ids. If they are one, add a column 'turn'."
            )


def _spelling(wanted: str, names: Collection[str]) -> str | None:
    alike = [wanted] if wanted in names else [name for name in names if plain(name) == plain(wanted)]
    if len(alike) > 1:
        raise SparringError(f"Both {alike[0]!r} and {alike[1]!r} could be the column {wanted!r}. Rename one.")
    return alike[0] if alike else None


def _mapped(ours: str, source: str, theirs: Mapping[str, Column], raw: Raw) -> Column:
    """The column that `source` names: `score`, the field `info.score`, the sum `a + 0.5*b`, or the list `x,y`."""
    if name := _spelling(source, theirs):
        return theirs[name]
    if source == ROW_NUMBER:
        return pa.array(np.arange(1, len(raw.table) + 1))
    if "," in source:
        names = [name for part in source.split(",") if (name := part.strip())] or [""]
        parts = np.array([_floats(name, _mapped(ours, name, theirs, raw), raw.decimal) for name in names])
        lists = pa.FixedSizeListArray.from_arrays(parts.T.ravel(), len(names), mask=pa.array(np.isnan(parts).all(0)))
        return lists.cast(pa.list_(pa.float64()))
    if "+" in source or "*" in source:
        terms = [match.groups() for term in source.split("+") if (match := _TERM.fullmatch(term))]
        parts = np.array([_floats(name, _mapped(ours, name, theirs, raw), raw.decimal) for _, name in terms])
        weighted = parts * np.array([[float(weight or 1)] for weight, _ in terms])
        # As in TRL, a part that has no value in some row does not apply to that row.
        return pa.array(np.nansum(weighted, axis=0), mask=np.isnan(parts).all(axis=0))
    return _field(ours, source, theirs)


def _field(ours: str, source: str, theirs: Mapping[str, Column]) -> Column:
    rows = {name: column.to_pylist() for name, column in theirs.items() if source.startswith(f"{name}.")}
    fields = {name: [dict(_flattened(name, value)) for value in values] for name, values in rows.items()}
    for own in fields.values():
        if any(source in row for row in own):
            return cells.array([row.get(source) for row in own])
    known = {*theirs, *(path for own in fields.values() for row in own for path in row)}
    raise SparringError(f"--column {ours}={source}: {unknown('column', source, known)}")


def _flattened(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A value and all its fields, each with its dotted path. In CSV an object is text."""
    yield path, value
    if isinstance(value := cells.decoded(value), dict):
        for key, inner in value.items():
            yield from _flattened(f"{path}.{key}", inner)


def _floats(name: str, column: Column, decimal: str | None) -> Any:
    return cells.numbers(name, column, decimal).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _typed(name: str, column: Column, untyped: bool, decimal: str | None, strict: bool) -> Column:
    try:
        return _convert(name, column, untyped, decimal)
    except SparringError as error:
        if strict or isinstance(error, OverLimit):
            raise
        return column


def _convert(name: str, column: Column, untyped: bool, decimal: str | None) -> Column:
    match KINDS.get(name):
        case "number":
            return cells.numbers(name, column, decimal)
        case "flag" if column.type != pa.bool_():
            return cells.flags(name, column)
        case "list" if cells.is_text(column):
            return cells.lists(name, column)
        case "id" | "text" if "struct<" in str(column.type) or cells.is_json(column):  # rows are compared by these
            return cells.as_json(cells.unpadded(column))
        case "id" if untyped:
            return cells.labels(column)
        case "text" if untyped and pc.all(pc.match_substring_regex(column, _FLOATS)).as_py():
            with suppress(SparringError):  # a continuous action, unlike the text "[4]"
                return cells.lists(name, column)
        case None if untyped:
            return cells.infer(column, decimal)
    return column
