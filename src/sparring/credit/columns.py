"""Checks that a table has the columns that an estimator asks for, and that training can supply them."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparring.core.errors import SparringError
from sparring.credit.tokens import Tokens
from sparring.tables import Steps
from sparring.tables.schema import COLUMNS, Column, Provider

_NEEDED = {"number": "a number", "numbers": "a list of numbers"}


def check_columns(steps: Steps, needs: Collection[str], wants: Collection[str] = ()) -> None:
    """Raise unless `needs` are there, and they and any of `wants` are filled in every episode that has not failed."""
    for name in needs:
        if name not in steps:
            about = (
                f" ({COLUMNS[name].meaning}). It comes from {COLUMNS[name].provider.value}" if name in COLUMNS else ""
            )
            raise SparringError(
                f"The table has no column {name!r}, which this estimator needs{about}. "
                f"If a file has it under another name, pass --column {name}=THAT."
            )
    for name in (*needs, *wants):
        if name in steps and name in COLUMNS and COLUMNS[name].dense:
            _check_filled(steps, COLUMNS[name])


def check_trainable(needs: Collection[str], *, has_tokens: bool) -> None:
    """Raise if training could never supply one of these columns."""
    for name in needs:
        if name in COLUMNS and COLUMNS[name].provider is Provider.USER:
            raise SparringError(
                f"This estimator needs the column {name!r} ({COLUMNS[name].meaning}), which only you can give. Run it "
                "on your own table with `sparring credit`, or train with a class of your own that adds the column."
            )
        if name in ("tokens", "token_entropies") and not has_tokens:
            raise SparringError(f"This estimator needs the column {name!r}, so the policy must be a language model.")


def _check_filled(steps: Steps, column: Column) -> None:
    unfit = _unfit(steps, column) & ~steps.in_failed_episode()
    if unfit.any():
        row = int(unfit.argmax())
        value = steps.arrow[column.name][row].as_py()
        found = "nothing" if value is None else repr(value)[:60]
        needed = _NEEDED.get(column.type, "a value")
        raise SparringError(f"Row {row + 1} has {found} as its {column.name}, where {needed} is needed.")


def _unfit(steps: Steps, column: Column) -> NDArray[np.bool_]:
    """The rows that are empty, or that hold something other than the column's type."""
    array = steps.arrow[column.name]
    missing = pc.is_null(array).to_numpy()
    if column.type not in _NEEDED or missing.all():
        return missing
    if column.type == "number":
        values = array.to_numpy()
        return ~np.isfinite(values) if values.dtype.kind in "iuf" else missing | _not_numbers(values)
    if not isinstance(array.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return np.ones(len(steps), bool)
    tokens = Tokens(steps, column.name)
    values = tokens[column.name]
    bad = ~np.isfinite(values) if values.dtype.kind in "iuf" else np.ones(len(values))
    return missing | (np.bincount(tokens.row, bad, len(steps)) > 0)


def _not_numbers(values: np.ndarray) -> np.ndarray:
    """In a column of text, the cells that made it so; if each reads as a number, all of them."""
    wrong = np.array([not str(x).lstrip("+-").replace(".", "", 1).isdecimal() for x in values])
    return wrong if wrong.any() else ~wrong
