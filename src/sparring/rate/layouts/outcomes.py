"""The words and numbers with which people write down who won."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from sparring.errors import SparringError, listed
from sparring.rate.layouts.sheet import SIDES, Sheet, squeezed
from sparring.tables.cells import folded
from sparring.tables.table import Floats

_MEANINGS = {"a": 1.0, "b": 0.0, "draw": 0.5, "skip": np.nan}
_WORDS = {
    1.0: "win won w winner1st disqualified2nd 1:0 a>b a>>b",
    0.0: "loss lose lost l winner2nd disqualified1st 0:1 b>a b>>a",
    0.5: "draw tie tied drawn d tie(bothbad) bothbad bothgood equal a=b 1/2:1/2 0.5:0.5 ½:½ 1/2 ½",
    np.nan: "failed error timeout aborted unfinished * na n/a #n/a nan null",
}
_WORDS_OF = {word: meaning for meaning, words in _WORDS.items() for word in words.split()}


def scores_of(sheet: Sheet, column: str, sides: tuple[str, str]) -> tuple[Floats, str]:
    """What `a` scored in each row, or NaN for no result; and how the values were read."""
    (names, (a, b)), (values, [code]) = sheet.names(*sides), sheet.labels(column)
    said = _said(sheet.outcomes, values)
    is_winner = squeezed(column).endswith(("winner", "label", "preference", "verdict"))
    vocabulary = _vocabulary(sides)
    meanings = [
        said[value] if value in said else _meaning(value, vocabulary, numbers=not is_winner) for value in values
    ]
    place = {name: index for index, name in enumerate(names)}
    loosely = {folded(name): index for name, index in place.items()}
    if len(loosely) == len(names):  # then a winner's name may be in any letter case, unless it is a side too
        unknown = [value for value, meaning in zip(values, meanings, strict=True) if meaning is None]
        place |= {value: loosely.get(folded(value), -1) for value in unknown}
    # A value is a name only where a score cannot be meant, and only if every such value names one of its own row.
    named = [
        -1 if value in said or (_number(value) is not None and not is_winner) else place.get(value, -1)
        for value in values
    ]
    winner = np.array([*named, -1])[code]
    strangers = (winner >= 0) & (winner != a) & (winner != b)
    if strangers.any() and all(meanings[value] is not None for value in np.unique(code[winner >= 0])):
        named, winner = [-1] * len(values), np.full(len(code), -1)
    elif strangers.any():
        row = strangers.argmax()
        raise SparringError(f"Row {row + 1} has the winner {values[code[row]]!r}, who is neither of its two players.")
    counts = np.bincount(code[code >= 0], minlength=len(values))
    if strange := [x for x in np.argsort(-counts, kind="stable") if meanings[x] is None and named[x] < 0]:
        shown = listed([f"{values[x][:40]!r} in {counts[x]:,} row(s)" for x in strange], 10)
        raise SparringError(
            f"The column {sheet.shown(column)!r} has outcomes that are not known: {shown}. Say what each means with "
            "--outcome VALUE=a, b, draw or skip. For margins or payoffs, name the column with --column payoff=NAME."
        )
    score = np.where(winner >= 0, winner == a, np.array([*meanings, np.nan], float)[code])
    weights = sheet.counts()
    counts = np.bincount(code + 1, weights, len(values) + 1)[1:].round().astype(int)
    told = [_told(values[x], meanings[x], counts[x], sheet, sides) for x in range(len(values)) if named[x] < 0]
    by_name = [f"the winner's name ({weights[winner >= 0].sum():,.0f})"] if winner.max() >= 0 else []
    return score, listed([*by_name, *told], 8)


def skipped(sheet: Sheet, column: str) -> Any:
    """The rows whose outcome the user said to skip."""
    values, [code] = sheet.labels(column)
    said = _said(sheet.outcomes, values)
    return np.isin(code, [place for place, value in enumerate(values) if np.isnan(said.get(value, 0))])


def _said(outcomes: Mapping[Any, str], values: Sequence[str]) -> dict[str, float]:
    for value, meaning in outcomes.items():
        if meaning not in _MEANINGS:
            raise SparringError(f"--outcome {value}={meaning}: the meaning must be a, b, draw or skip.")
    meanings = {_plain(str(value)): _MEANINGS[meaning] for value, meaning in outcomes.items()}
    return {value: meanings[_plain(value)] for value in values if _plain(value) in meanings}


def _vocabulary(sides: tuple[str, str]) -> dict[str, float]:
    """A side goes by its column's name or by a usual one. `player1` is first or second, as the columns have it."""
    pairs = [pair for pair in SIDES if not pair[0].endswith(("0", "1")) and pair[1] != "opponent"]
    own = (squeezed(sides[0]), squeezed(sides[1]))
    ends = [
        (who + own[0][-1], who + own[1][-1]) for who in ("p", "player") if own[0][-1:] + own[1][-1:] in ("01", "12")
    ]
    words = {
        word + end: 1.0 - side
        for pair in [*pairs, *ends, own]
        for side, word in enumerate(pair)
        for end in ("", "win", "wins", "won")
    }
    letters = {"home": {"h": 1.0, "a": 0.0, "d": 0.5}, "left": {"l": 1.0, "r": 0.0}}.get(own[0][:4])
    return {word: x for word, x in (words | _WORDS_OF).items() if not letters or len(word) > 1} | (letters or {})


def _meaning(value: str, vocabulary: Mapping[str, float], *, numbers: bool) -> float | None:
    if (number := _number(value)) is not None:  # as a winner, 0 could be the first seat or a draw
        return number if numbers and 0 <= number <= 1 else None
    if numbers and value.casefold() in ("true", "false"):
        return float(value.casefold() == "true")
    dashes = value.replace("-", ":").replace("\N{EN DASH}", ":").replace(" ", "")
    return vocabulary.get(dashes, vocabulary.get(squeezed(value)))


def _number(value: str) -> float | None:
    with suppress(ValueError):
        if (number := float(value.replace(",", ".").replace("\N{MINUS SIGN}", "-"))) == number:
            return number
    return None


def _plain(value: str) -> str | float:
    return value.strip().casefold() if (number := _number(value)) is None else number


def _told(value: str, meaning: Any, count: int, sheet: Sheet, sides: tuple[str, str]) -> str:
    words = {1.0: f"{sheet.shown(sides[0])} wins", 0.0: f"{sheet.shown(sides[1])} wins", 0.5: "a draw"}
    return f"{value} = {words.get(meaning, 'a share of the win' if meaning == meaning else 'no result')} ({count:,})"
