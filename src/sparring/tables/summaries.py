"""Finds the rows of totals and averages that spreadsheets add to a table."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import compress
from numbers import Number
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparring.core.errors import SparringError
from sparring.tables import cells

_WORDS = (
    "(?:sub-?)?total(?:s|e|es)?|totaal|sum|summe|summary|suma|somme|gesamt(?:summe|ergebnis)?|insgesamt|all|overall|"
    "averages?|avg|means?|median|mittelwert|durchschnitt|moyenne|promedio|média|media|count|合计|总计|合計|平均|итого|Σ"
)
# As in Total, Grand total, Sum of rewards, Mean (4 rows), **Total** and Total: 4 tasks.
_LABEL = rf"(?i)^[\s*_#(]*(?:\S+ )?(?:{_WORDS})(?: [a-z]+){{0,2}}(?: ?\(.*\)|: ?\d+(?: [a-z]+)?)?[\s*_:.)]*$"
_PLAIN_LABEL = rf"(?i)\W*(?:grand )?(?:{_WORDS})(?: ?[:(] ?\d.*)?\W*"
# An agent may be called Max or best, so these count only beside another summary, and where the numbers bear them out.
_STATISTICS: dict[str, Callable[[NDArray[np.float64]], list[float]]] = {
    "max|maximum|min|minimum|best|worst": lambda x: [x.max(), x.min()],
    r"std|stdev|std\.? ?dev\.?|standard deviation|sd": lambda x: [x.std(), x.std(ddof=1)],
}
_STATISTIC = rf"(?i)^\s*(?:{'|'.join(_STATISTICS)})\s*$"
_BLANKS = ("", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "n/a", "nan")
_AT_END = 3  # rows, as in a total, a mean and a median
_LONGEST = 200  # characters of a cell that are looked at
_OTHER = "[...]"  # stands for a list or an object


def is_summary_name(cell: str) -> bool:
    return bool(re.match(_LABEL, cell))


def without_summaries(table: pa.Table, decimal: str | None = ".", lines: Sequence[int] | None = None) -> pa.Table:
    """The other rows of a table. `lines` has each row's line in its file."""
    kept = _true_rows(table, decimal, lines)
    return table if kept.all() else table.filter(kept)


def records_without_summaries(records: Sequence[Mapping[Any, Any]]) -> list[Any]:
    """The same for rows whose values may be anything."""

    def text(value: Any) -> str | None:
        return None if value is None else str(value)[:_LONGEST] if isinstance(value, str | Number) else _OTHER

    names = dict.fromkeys(name for record in records for name in record)
    table = pa.table({str(name): cells.as_json(text(record.get(name)) for record in records) for name in names})
    return [*compress(records, _true_rows(table, ".", None))] if names else [*records]


def _true_rows(table: pa.Table, decimal: str | None, lines: Sequence[int] | None) -> NDArray[np.bool_]:
    """Which rows are no summaries.

    A name such as Total is not enough, as a task or an agent may be called so. The row must also hold no other text,
    and either sum up other rows or lack a text that all others have.
    """
    table = pa.table([*map(cells.plain_typed, table.columns)], names=table.column_names)
    labels, kept = np.array([*map(_labels, table.columns)], bool), np.ones(len(table), bool)
    labelled = labels.any(axis=0)
    if not labelled.any() or labelled.all():
        return kept
    texts = [*map(_as_text, table.columns)]
    sheet, start = _Sheet(texts, decimal, labels), 0

    def named(row: int, label: str) -> str:
        return f"Line {lines[row]} ({label!r})" if lines else f"Row {row + 1} ({label!r})"

    for row, label, in_place in sheet.suspects():
        above = np.flatnonzero(kept[:row])
        blocks = [above, above[above >= start]] if len(above) else [np.flatnonzero(~labelled)]
        telling = is_summary_name(label) and sheet.opens_with_label[row]
        if (telling and in_place and sheet.lacks_text[row]) or any(sheet.sums_up(row, x, label) for x in blocks):
            kept[row], start = False, row
            logging.getLogger(__name__).warning(f"{named(row, label)} is a summary of other rows, so it is left out.")
        elif telling and sheet.is_partial[row] and (in_place or sheet.has_numbers[row]):
            raise SparringError(
                f"{named(row, label)} looks like a summary, but does not sum up the other rows. Delete it if it is "
                "one, or else fill in its empty cells."
            )
    *others, last = texts[0].to_pylist()
    if kept[-1] and last not in others and re.fullmatch(_PLAIN_LABEL, last or ""):
        note = f"{named(len(table) - 1, last.strip())} does not sum up the other rows, so it is read as one of them."
        logging.getLogger(__name__).warning(note)
    return kept


def _labels(column: cells.Array) -> NDArray[np.bool_]:
    """The cells that could name a summary."""
    if not cells.is_text(column):
        return np.zeros(len(column), bool)
    return pc.match_substring_regex(column, f"{_LABEL}|{_STATISTIC}").fill_null(False).to_numpy()


def _as_text(column: cells.Array) -> cells.Array:
    """As a CSV file would have it, as far as that matters here."""
    if not cells.is_nested(column):
        with suppress(pa.ArrowException):
            return column.cast(pa.large_string())
    return pc.if_else(pc.is_valid(column), _OTHER, None)


class _Sheet:
    """A table's cells as [columns, rows], of which `labels` are those that could name a summary.

    Attributes:
        opens_with_label: The rows with no cell before the name. After an id, `Total: 21` is likelier an observation.
        is_partial: The rows with a gap in a column that is full in every row without such a name.
        lacks_text: Those of them whose gap is in a column of text, or that have nothing but the name.
    """

    def __init__(self, texts: Sequence[cells.Array], decimal: str | None, labels: NDArray[np.bool_]) -> None:
        self._written, self._labels = [pc.utf8_trim_whitespace(column.fill_null("")) for column in texts], labels
        self._texts = [*map(pc.utf8_lower, self._written)]
        self._numbers = np.array([_numbers(column, decimal) for column in self._texts])
        blank = np.array([pc.is_in(column, pa.array(_BLANKS)).to_numpy() for column in self._texts])
        is_number = ~np.isnan(self._numbers)
        self._has_text = np.logical_or.reduce(~is_number & ~blank & ~labels)
        self.opens_with_label = labels.argmax(axis=0) == blank.argmin(axis=0)
        self.has_numbers = np.logical_or.reduce(is_number)
        gaps = blank & ~blank[:, ~labels.any(axis=0)].any(axis=1, keepdims=True)
        self.is_partial = np.logical_or.reduce(gaps)
        self.lacks_text = np.logical_or.reduce(gaps[~is_number.any(axis=1)]) | (self.is_partial & ~self.has_numbers)

    def suspects(self) -> list[tuple[int, str, bool]]:
        """Rows with their names, and whether each stands first, last or below the rows that it names."""
        found, unlabelled = [], np.flatnonzero(~self._labels.any(axis=0))
        end = min(len(self.is_partial) - _AT_END, unlabelled[-1])
        for place, column in enumerate(self._texts):
            rows = np.flatnonzero(self._labels[place] & (self._labels.argmax(axis=0) == place))
            labels = Counter(column.take(rows).to_pylist())
            true_names = set(column.take(rows[self._has_text[rows]]).to_pylist())
            for row in rows[~self._has_text[rows]].tolist():
                before, name, after = (
                    column[x].as_py() if 0 <= x < len(column) else "" for x in range(row - 1, row + 2)
                )
                if name in true_names or name in (before, after):  # as a group's is
                    continue
                if not is_summary_name(name) and not (labels[name] == 1 and (before in labels or after in labels)):
                    continue
                in_place = not 0 < row < end or "subtotal" in name or before in name.split()
                if in_place or self.is_partial[row]:
                    found.append((row, self._written[place][row].as_py(), in_place))
        return sorted(found)

    def sums_up(self, row: int, block: NDArray[np.int64], label: str) -> bool:
        """Whether each of the row's numbers is the sum, the mean or the count of its column in the block."""
        places = np.flatnonzero(~np.isnan(self._numbers[:, row]))
        statistic = next((x for names, x in _STATISTICS.items() if re.fullmatch(f"(?i){names}", label)), None)
        if not len(places) or (len(block) < 2 and not self.is_partial[row]) or (statistic and len(places) < 2):
            return False
        for place in places:
            others = self._numbers[place, block]
            others = others[~np.isnan(others)]
            middle = np.median if "median" in label.casefold() else np.mean
            figures = [others.sum(), middle(others)] if len(others) else []
            if (self.is_partial[row] and self.opens_with_label[row]) or not len(others):
                figures.append(len(block))
            decimals = re.search(r"[.,](\d+)", self._texts[place][row].as_py())
            rounding = 10.0 ** -len(decimals[1]) if decimals else 0.0
            if statistic:
                figures, rounding = statistic(others) if len(others) > 1 else [], rounding / 2
            if not np.isclose(self._numbers[place, row], figures, rtol=0 if statistic else 0.005, atol=rounding).any():
                return False
        return True


def _numbers(column: cells.Array, decimal: str | None) -> NDArray[np.float64]:
    """NaN for each cell that is none."""
    column = pc.replace_substring_regex(column, r"\s*(%|±.*)$", "")
    spelt = pc.match_substring_regex(column, r"^[-+\x{2212}]?[.,]?\d[\d.,\s\x{a0}]*(e[-+]?\d+)?$")
    with suppress(SparringError):
        numbers = cells.numbers("", pc.if_else(spelt, column, None), decimal or ".")
        return numbers.cast(pa.float64(), safe=False).to_numpy()
    return np.full(len(column), np.nan)
