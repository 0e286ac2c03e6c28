"""Finds the rows of totals and averages that spreadsheets add to a table."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparring.errors import SparringError
from sparring.tables import cells

_WORDS = (
    "(?:sub-?)?total(?:s|e|es)?|totaal|sum|summe|summary|suma|somme|gesamt(?:summe|ergebnis)?|insgesamt|all|overall|"
    "averages?|avg|means?|median|mittelwert|durchschnitt|moyenne|promedio|média|media|count|合计|总计|合計|平均|итого|Σ"
)
# As in Total, Grand total, Sum of rewards, Mean (4 rows), **Total** and Total: 4 tasks.
_LABEL = rf"(?i)^[\s*_#(]*(?:\S+ )?(?:{_WORDS})(?: [a-z]+){{0,2}}(?: ?\(.*\)|: ?\d+(?: [a-z]+)?)?[\s*_:.)]*$"
_BLANKS = ("", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "n/a")
_AT_END = 3  # rows, as in a total, a mean and a median


def is_summary_name(cell: str) -> bool:
    return bool(re.match(_LABEL, cell))


def without_summaries(table: pa.Table, decimal: str | None, lines: Sequence[int]) -> pa.Table:
    """The other rows of a table of text. `lines` has each row's line in the file.

    A name such as Total is not enough, as a task or an agent may be called so. The row must also hold no other text,
    and either sum up other rows or lack a text that all others have.
    """
    labels = [pc.match_substring_regex(column, _LABEL).fill_null(False).to_numpy() for column in table.columns]
    labelled = np.any(labels, axis=0)
    if not labelled.any() or labelled.all():
        return table
    sheet, kept, start = _Sheet(table, decimal, labels), np.ones(len(table), bool), 0
    for row in np.flatnonzero(labelled & ~sheet.has_text):
        place = next(place for place, own in enumerate(labels) if own[row])
        label, partial = table.column(place)[row].as_py().strip(), sheet.is_partial[row]
        if not partial and not _where_summaries_stand(table.column(place), row):
            continue
        above = np.flatnonzero(kept[:row])
        blocks = [above, above[above >= start]] if len(above) else [np.flatnonzero(~labelled)]
        named = f"Line {lines[row]} ({label!r})"
        if sheet.lacks_text[row] or any(sheet.sums_up(row, block, label) for block in blocks):
            kept[row], start = False, row
            logging.getLogger(__name__).warning(f"{named} is a summary of other rows, so it is left out.")
        elif partial:
            raise SparringError(
                f"{named} looks like a summary, but its numbers are not those of the other rows. Delete it if it is "
                "one, or else fill in its empty cells."
            )
        elif row == len(table) - 1 and re.fullmatch(rf"(?i)\W*(grand )?({_WORDS})\W*", label):
            logging.getLogger(__name__).warning(f"{named} does not sum up the others, so it is read as a row.")
    return table.filter(kept)


def _where_summaries_stand(column: cells.Column, row: int) -> bool:
    """First, last, or below the rows that it names. A name that the next row repeats is that of a group."""
    before, label, after = (
        (column[place].as_py() or "").casefold() if 0 <= place < len(column) else ""
        for place in (row - 1, row, row + 1)
    )
    if label in (before, after):
        return False
    return row == 0 or row >= len(column) - _AT_END or "subtotal" in label or before in label.split()


class _Sheet:
    """A table's cells as [columns, rows], of which `labels` are those that could name a summary.

    Attributes:
        has_text: The rows that hold more than numbers and such names.
        is_partial: The rows with a gap in a column that is full in every row without such a name.
        lacks_text: Those of them whose gap is in a column of text.
    """

    def __init__(self, table: pa.Table, decimal: str | None, labels: Sequence[NDArray[np.bool_]]) -> None:
        self._texts = [pc.utf8_lower(pc.utf8_trim_whitespace(column.fill_null(""))) for column in table.columns]
        self._numbers = np.array([_numbers(column, decimal) for column in self._texts])
        blank = np.array([pc.is_in(column, pa.array(_BLANKS)).to_numpy() for column in self._texts])
        self.has_text = (np.isnan(self._numbers) & ~blank & ~np.array(labels)).any(axis=0)
        always_filled = ~blank[:, ~np.any(labels, axis=0)].any(axis=1)
        self.is_partial = blank[always_filled].any(axis=0)
        self.lacks_text = blank[always_filled & np.isnan(self._numbers).all(axis=1)].any(axis=0)

    def sums_up(self, row: int, block: NDArray[np.int64], label: str) -> bool:
        """Whether each of the row's numbers is the sum, the mean or the count of its column in the block."""
        places = np.flatnonzero(~np.isnan(self._numbers[:, row]))
        if not self.is_partial[row] and (len(block) < 2 or not len(places)):
            return False
        for place in places:
            others = self._numbers[place, block]
            others = others[~np.isnan(others)]
            middle = np.median if "median" in label.casefold() else np.mean
            figures = [others.sum(), middle(others)] if len(others) else []
            if self.is_partial[row] or not len(others):
                figures.append(len(block))
            decimals = re.search(r"[.,](\d+)", self._texts[place][row].as_py())
            rounding = 10.0 ** -len(decimals[1]) if decimals else 0.0
            if not np.isclose(self._numbers[place, row], figures, rtol=0.005, atol=rounding).any():
                return False
        return True


def _numbers(column: cells.Column, decimal: str | None) -> NDArray[np.float64]:
    """NaN for each cell that is none."""
    column = pc.replace_substring_regex(column, r"\s*(%|±.*)$", "")
    spelt = pc.match_substring_regex(column, r"^[-+\x{2212}]?[.,]?\d[\d.,\s\x{a0}]*(e[-+]?\d+)?$")
    with suppress(SparringError):
        return (
            cells.numbers("", pc.if_else(spelt, column, None), decimal or ".").cast(pa.float64(), safe=False).to_numpy()
        )
    return np.full(len(column), np.nan)
