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
_PLAIN_LABEL = rf"(?i)\W*(?:grand )?(?:{_WORDS})(?: ?[:(] ?\d.*)?\W*"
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
    labelled = np.logical_or.reduce(labels)
    if not labelled.any() or labelled.all():
        return table
    sheet, kept, start = _Sheet(table, decimal, np.array(labels)), np.ones(len(table), bool), 0
    for row, label, in_place in sheet.suspects():
        above = np.flatnonzero(kept[:row])
        blocks = [above, above[above >= start]] if len(above) else [np.flatnonzero(~labelled)]
        named = f"Line {lines[row]} ({label!r})"
        if (in_place and sheet.lacks_text[row]) or any(sheet.sums_up(row, block, label) for block in blocks):
            kept[row], start = False, row
            logging.getLogger(__name__).warning(f"{named} is a summary of other rows, so it is left out.")
        elif sheet.is_partial[row] and (in_place or sheet.has_numbers[row]):
            raise SparringError(
                f"{named} looks like a summary, but does not sum up the other rows. Delete it if it is one, or else "
                "fill in its empty cells."
            )
    *others, last = table.column(0).to_pylist()
    if kept[-1] and last not in others and re.fullmatch(_PLAIN_LABEL, last or ""):
        doubt = f"Line {lines[-1]} ({last.strip()!r}) does not sum up the other rows, so it is read as one of them."
        logging.getLogger(__name__).warning(doubt)
    return table.filter(kept)


class _Sheet:
    """A table's cells as [columns, rows], of which `labels` are those that could name a summary.

    Attributes:
        is_partial: The rows with a gap in a column that is full in every row without such a name.
        lacks_text: Those of them whose gap is in a column of text, or that have nothing but the name.
    """

    def __init__(self, table: pa.Table, decimal: str | None, labels: NDArray[np.bool_]) -> None:
        self._table, self._labels = table, labels
        self._texts = [pc.utf8_lower(pc.utf8_trim_whitespace(column.fill_null(""))) for column in table.columns]
        self._numbers = np.array([_numbers(column, decimal) for column in self._texts])
        blank = np.array([pc.is_in(column, pa.array(_BLANKS)).to_numpy() for column in self._texts])
        is_number = ~np.isnan(self._numbers)
        self._has_text = np.logical_or.reduce(~is_number & ~blank & ~labels)
        self.has_numbers = np.logical_or.reduce(is_number)
        gaps = blank & ~blank[:, ~labels.any(axis=0)].any(axis=1, keepdims=True)
        self.is_partial = np.logical_or.reduce(gaps)
        self.lacks_text = np.logical_or.reduce(gaps[~is_number.any(axis=1)]) | (self.is_partial & ~self.has_numbers)

    def suspects(self) -> list[tuple[int, str, bool]]:
        """Rows with their names, and whether each stands first, last or below the rows that it names."""
        found = []
        for place, column in enumerate(self._texts):
            rows = np.flatnonzero(self._labels[place] & (self._labels.argmax(axis=0) == place))
            true_names = set(column.take(rows[self._has_text[rows]]).to_pylist())
            for row in rows[~self._has_text[rows]].tolist():
                before, name, after = (
                    column[x].as_py() if 0 <= x < len(column) else "" for x in range(row - 1, row + 2)
                )
                if name in true_names or name in (before, after):  # as a group's is
                    continue
                in_place = not 0 < row < len(column) - _AT_END or "subtotal" in name or before in name.split()
                if in_place or self.is_partial[row]:
                    found.append((row, self._table.column(place)[row].as_py().strip(), in_place))
        return sorted(found)

    def sums_up(self, row: int, block: NDArray[np.int64], label: str) -> bool:
        """Whether each of the row's numbers is the sum, the mean or the count of its column in the block."""
        places = np.flatnonzero(~np.isnan(self._numbers[:, row]))
        if not len(places) or (len(block) < 2 and not self.is_partial[row]):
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
        numbers = cells.numbers("", pc.if_else(spelt, column, None), decimal or ".")
        return numbers.cast(pa.float64(), safe=False).to_numpy()
    return np.full(len(column), np.nan)
