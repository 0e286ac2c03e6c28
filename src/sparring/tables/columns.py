"""Gives a table's columns our names and types. Columns that we do not know keep their names."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparring.errors import SparringError, unknown
from sparring.limits import OverLimit
from sparring.tables import cells
from sparring.tables.cells import Column

ROW_NUMBER = "row_number"  # a source for `--column` that every table has

_NAMES = {
    "id": "episode group agent game task policy seed outcome parent_episode",
    "text": "observation next_observation action response reasoning finish_reason error",
    "number": "reward return turn tick round update parent_turn value next_value logprob ref_logprob entropy advantage "
    "greedy_return ref_return progress value_high value_switch",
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
    """

    table: pa.Table
    untyped: Collection[str] = ()
    decimal: str | None = "."


def plain(name: str) -> str:
    """A column's name without regard to case and spaces."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def clean(raw: Raw, mapping: Mapping[str, str], needs: Collection[str], *, typed: bool = True) -> pa.Table:
    """Copy the columns of `mapping` (ours to theirs), respell ours, and if `typed` give each its type."""
    names = raw.table.column_names
    for name in {name for name in names if names.count(name) > 1}:
        raise SparringError(f"There are two columns named {name!r}. Rename one.")
    theirs = {name: _decoded(raw.table[name]) for name in names}
    found = {name: (column, name in raw.untyped) for name, column in theirs.items()}
    for ours in (KINDS.keys() | needs) - mapping.keys() if typed else ():
        if name := _spelling(ours, names):
            found = {ours if key == name else key: value for key, value in found.items()}
    for key, source in mapping.items():
        if (ours := plain(key) if plain(key) in KINDS else key) in found and source != ours:
            found[f"original_{ours}"] = found[ours]
        found[ours] = _mapped(ours, source, theirs, raw), _spelling(source, names) in raw.untyped
    if not typed:
        return pa.table({name: column for name, (column, _) in found.items()})
    strict = {*_STRICT, *needs}
    return pa.table({name: _typed(name, *found[name], raw.decimal, name in strict) for name in found})


def _spelling(wanted: str, names: Collection[str]) -> str | None:
    alike = [wanted] if wanted in names else [name for name in names if plain(name) == plain(wanted)]
    if len(alike) > 1:
        raise SparringError(f"Both {alike[0]!r} and {alike[1]!r} could be the column {wanted!r}. Rename one.")
    return alike[0] if alike else None


def _decoded(column: Column) -> Column:
    """Few of Arrow's functions take the categories of pandas or string views."""
    if pa.types.is_dictionary(column.type):
        values = column.combine_chunks()
        column = _decoded(values.dictionary).take(values.indices)
    return column.cast(pa.large_string()) if column.type == pa.string_view() else column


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
    fields = dict(theirs)
    while nested := [name for name in fields if pa.types.is_struct(fields[name].type)]:
        flat = pa.table({name: fields.pop(name) for name in nested}).flatten()
        fields |= dict(zip(flat.column_names, flat.columns, strict=True))
    if source not in fields:
        raise SparringError(f"--column {ours}={source}: {unknown('column', source, fields)}")
    return fields[source]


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
        case "id" | "text" if "struct<" in str(column.type):  # rows are compared by these
            return cells.as_json(column.to_pylist())
        case "id" if untyped:
            return cells.labels(column)
        case "text" if untyped and pc.all(pc.match_substring_regex(column, _FLOATS)).as_py():
            with suppress(SparringError):  # a continuous move, unlike the text "[4]"
                return cells.lists(name, column)
        case None if untyped:
            return cells.infer(column, decimal)
    return column
