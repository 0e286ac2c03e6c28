"""A table whose columns are found under any of their usual names."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparring.core.errors import SparringError, unknown
from sparring.rate.data import Evidence
from sparring.rate.readers.leaderboard import Choice
from sparring.tables import cells
from sparring.tables.schema import Raw, clean
from sparring.tables.table import Floats, Ints

_WHO = ("", "model", "player", "agent", "policy", "team", "system", "bot", "name", "item")
_ENDS = [("a", "b"), ("1", "2"), ("0", "1"), ("x", "y"), ("one", "two")]
_PLACES = [("left", "right"), ("first", "second"), ("white", "black"), ("home", "away")]
SIDES = [
    *_PLACES,
    *((who + a, who + b) for a, b in _ENDS for who in (*_WHO, "p") if who or a.isalpha()),
    *((a + who, b + who) for a, b in _PLACES for who in _WHO[1:]),
    *((who, "opponent") for who in _WHO[1:]),
    ("row", "column"),
]
POINTS = [
    *((what + a, what + b) for a, b in _ENDS[:2] + _PLACES for what in ("score", "points", "return", "reward")),
    *((a + what, b + what) for a, b in _ENDS[:1] + _PLACES for what in ("score", "points", "goals")),
    ("winnermodela", "winnermodelb"),
]
_OTHER_NAMES = {
    "winner": "result outcome verdict preference label",
    "score": "value reward return accuracy acc success points",
    "agent": "model policy player system method algorithm name modelname bot",
    "task": "prompt promptid questionid question taskid problem problemid benchmark dataset env environment",
    "seed": "deal",
    "count": "weight",
    "ranking": "vote ballot order",
    "rank": "place position",
    **dict.fromkeys(
        ("a", "b", "score_a", "score_b", "wins_a", "wins_b", "loser", "payoff", "tokens_a", "tokens_b", "failed"), ""
    ),
}
_OF_RESULTS = ("episode", "group", "game", "policy", "return", "reward", "outcome", "result", "scoring")
EXPECTED = [
    *(name for ours, others in _OTHER_NAMES.items() for name in (ours, *others.split())),
    *(name for pair in _PLACES for name in pair),
    *(who + gap + end for who in _WHO[1:] for gap in ("", "_") for end in "ab12"),
    "third",
]
_BLANKS = ("-", "--", "\N{EN DASH}", "\N{EM DASH}", "?")
_ERROR_BAR = r"\s*\(?(±|\+/?-).*"
_ORNAMENT = r"^[\s*_]*([^*_†‡(]*[\d%])[\s*_†‡]*(\([\d.,]+%?\)[\s*_†‡]*)?$"  # bold type, a footnote's mark or `(0.4)`
_NUMBER = re.compile(r"(?i)\W?[\d.,\s]+(e[-+]?\d+)?(\s*[%*±(].*)?|true|false")


class Reading(NamedTuple):
    """A reader's result. `format` says what the source was taken for, and `left_out` counts the rest, by cause."""

    evidence: Evidence
    format: str
    left_out: Mapping[str, int] = {}
    notes: Sequence[str] = ()


class Sheet:
    """A table to be rated. No cell is typed before its part is known, or the agents 1.0 and 1.10 would be numbers.

    Attributes:
        named: Our names that the user gave a column for.
        outcomes: What the user said that values of the outcome mean.
        choice: What the user said of the tasks in a table of scores.
    """

    def __init__(
        self, raw: Raw, columns: Mapping[str, str], outcomes: Mapping[Any, str], ignore: Sequence[str], choice: Choice
    ) -> None:
        known = [*_OTHER_NAMES, *_OF_RESULTS]
        for ours in columns:
            if ours not in known:
                raise SparringError(f"--column {ours}=...: {unknown('name', ours, known)}")
        if not len(raw.table):
            raise SparringError("The table has no rows.")
        for name in ignore:
            same = [x for x in raw.table.column_names if squeezed(x) == squeezed(name)]
            if not same:
                raise SparringError(f"--ignore: {unknown('column', name, raw.table.column_names)}")
            raw = replace(raw, table=raw.table.drop_columns(same))
        self._names: dict[tuple[str, ...], tuple[list[str], list[Ints]]] = {}
        self.raw, self.named, self.outcomes, self.choice = raw, columns, outcomes, choice
        self.table = clean(raw, columns, (), typed=False)
        self._by_squeezed = {squeezed(name): name for name in reversed(self.table.column_names)}

    def __len__(self) -> int:
        return len(self.table)

    def column(self, *spellings: str) -> str | None:
        """The first of these that the table has, in any letter case and with any spaces. One that was named leads."""
        for name in sorted(spellings, key=lambda name: name not in self.named):
            if squeezed(name) in self._by_squeezed:
                return name if name in self.named else self._by_squeezed[squeezed(name)]
        return None

    def find(self, ours: str, *more: str) -> str | None:
        return self.column(ours, *_OTHER_NAMES[ours].split(), *more)

    def pair(self, ours: tuple[str, str], usual: Iterable[tuple[str, str]]) -> tuple[str, str] | None:
        """Two columns that belong together."""
        found = self._by_squeezed
        for pair in [ours, *usual]:
            first, second = (x if x in self.named else found.get(squeezed(y)) for x, y in zip(ours, pair, strict=True))
            if first and second:
                return first, second
        return None

    def shown(self, *columns: str) -> str:
        """The columns' names as the file has them."""
        return ", ".join(self.named.get(column, column) for column in columns)

    def numbers(self, column: str) -> Floats:
        """A column's numbers, with NaN where a cell is empty."""
        values = self.table[column]
        if cells.is_text(values):
            values = pc.replace_substring_regex(pc.replace_substring_regex(values, _ERROR_BAR, ""), _ORNAMENT, r"\1")
            blank = pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(values)), pa.array([*_BLANKS, *cells.MISSING]))
            values = pc.if_else(blank, None, values)
            if pc.all(pc.match_substring_regex(values, r"%\s*$")).as_py():
                return self._finite(column, pc.replace_substring_regex(values, r"%\s*$", "")) / 100
        return self._finite(column, values)

    def is_numeric(self, column: str) -> bool:
        """Whether most of its cells that are filled start like a number. `numbers` names any that is not one."""
        values, [code] = self.labels(column)
        filled = np.array([value not in _BLANKS and value.casefold() not in cells.MISSING for value in values], bool)
        bare = [re.sub(_ORNAMENT, r"\1", re.sub(_ERROR_BAR, "", value)) for value in values]
        digits = np.array([bool(_NUMBER.fullmatch(value)) for value in bare], bool)
        counts = np.bincount(code[code >= 0], minlength=len(values))
        return bool(2 * counts[digits & filled].sum() >= counts[filled].sum())

    def labels(self, *columns: str) -> tuple[list[str], list[Ints]]:
        """The names in these columns, in an order that the rows' own has no part in, and each cell's. Empty is -1."""
        return numbered(*(self.table[column] for column in columns))

    def names(self, *columns: str) -> tuple[list[str], list[Ints]]:
        """As `labels`, where no cell may be empty."""
        names, codes = self._names[columns] = self._names.get(columns) or self.labels(*columns)
        for column, own in zip(columns, codes, strict=True):
            if (own < 0).any():
                row = (own < 0).argmax()
                raise SparringError(f"Row {row + 1} has no name in the column {self.shown(column)!r}. Fill it in.")
        return names, codes

    @cached_property
    def failed(self) -> Any:
        column = self.find("failed")
        if not column:
            return np.zeros(len(self), bool)
        return cells.flags(column, self.table[column]).fill_null(False).to_numpy()

    def counts(self, column: str | None = None) -> Floats:
        """By default, how many times each row counts."""
        column = column or self.find("count")
        if not column:
            return np.ones(len(self))
        counts = self.numbers(column)
        bad = ~(counts >= 0) | (counts > 1e12)
        if bad.any():
            row = bad.argmax()
            raise SparringError(f"Row {row + 1} needs a number from 0 to 1e12 in the column {self.shown(column)!r}.")
        return counts

    def _finite(self, column: str, values: Any) -> Floats:
        typed = cells.numbers(self.shown(column), values, self.raw.decimal)
        numbers = typed.cast(pa.float64(), safe=False).to_numpy()
        if np.isinf(numbers).any():
            row = np.isinf(numbers).argmax()
            raise SparringError(f"Row {row + 1} has an infinite {self.shown(column)}. Correct it, or leave it empty.")
        return numbers


def squeezed(name: str) -> str:
    return re.sub(r"[\s_.-]+", "", name.casefold())


def numbered(*columns: Any) -> tuple[list[str], list[Ints]]:
    encoded = [_encoded(column) for column in columns]
    texts = [[_label(value) for value in column.dictionary.to_pylist()] for column in encoded]
    names = in_order({text for own in texts for text in own} - {""})
    place = {name: index for index, name in enumerate(names)} | {"": -1}
    lookups = [np.array([place[text] for text in own], np.int64) for own in texts]
    return names, [lookup[column.indices.to_numpy()] for lookup, column in zip(lookups, encoded, strict=True)]


def check_spellings(names: Sequence[str], place: Ints, who: Ints) -> None:
    """Refuse names that differ only in how they are typed, unless they are seen to be two in some one place."""
    first: dict[str, int] = {}
    for own, name in enumerate(names):
        other = first.setdefault(cells.folded(name), own)
        if other != own and not len(np.intersect1d(place[who == own], place[who == other])):
            raise SparringError(
                f"{names[other]!r} and {name!r} differ only in letter case, spaces or the like. "
                "Spell them alike if they are the same, or else rename one."
            )


def in_order(names: Iterable[str]) -> list[str]:
    """Shorter numbers first, so that 9 comes before 10."""
    return sorted(names, key=lambda name: (len(name) if name.isdecimal() else np.inf, name))


def compacted(names: Sequence[str], *codes: Ints) -> tuple[list[str], list[Ints]]:
    """Without the names that no code is left for."""
    used = sum(np.bincount(own, minlength=len(names)) for own in codes) > 0
    place = np.cumsum(used) - 1
    return [names[index] for index in np.flatnonzero(used).tolist()], [place[own] for own in codes]


def _encoded(column: Any) -> Any:
    if pa.types.is_nested(column.type) or pa.types.is_null(column.type):
        column = cells.as_json(column.to_pylist())
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return column.dictionary_encode(null_encoding="encode")


def _label(value: Any) -> str:
    if value is None or value != value:
        return ""
    whole = isinstance(value, float) and value.is_integer()  # as pandas keeps integers beside a gap
    return unicodedata.normalize("NFC", str(int(value) if whole else value)).replace("\xa0", " ").strip()
