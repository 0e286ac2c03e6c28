"""Markers: patterns that find the parts of a reply, and turn them into columns."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparring.core.errors import SparringError
from sparring.credit.tokens import Tokens, token_counts
from sparring.tables import Steps
from sparring.tables.schema import COLUMNS, check_own_column

TOKEN_MARKERS = "token_markers"


class Markers:
    """Regular expressions by name. Each gives a column of that name, from its first match in each reply.

    The value is the text of the pattern's first group, or of the whole match if it has none. In a column of flags it
    is whether there is such text. A match also ends a block of the reply, which begins where the one before it ended.
    `token_markers` names the block that each token begins in, and is null after the last.
    """

    def __init__(self, patterns: Mapping[str, str]) -> None:
        self._patterns = {}
        for name, pattern in sorted(patterns.items()):
            check_own_column(name, "learner.markers")
            try:
                self._patterns[name] = re.compile(pattern, re.DOTALL)
            except re.error as error:
                raise SparringError(f"learner.markers.{name} is not a regular expression: {error}.") from error

    @property
    def columns(self) -> set[str]:
        return {*self._patterns, TOKEN_MARKERS} if self._patterns else set()

    def annotate(self, steps: Steps) -> Steps:
        if not self._patterns:
            return steps
        values: dict[str, list[str | None]] = {name: [] for name in self._patterns}
        blocks = []
        for pieces in _pieces(steps):
            text = "".join(pieces)
            found = {name: match for name, pattern in self._patterns.items() if (match := pattern.search(text))}
            for name, column in values.items():
                column.append(_text_of(found.get(name)))
            blocks.append(_blocks(pieces, found))
        columns = {name: _typed(name, column) for name, column in values.items()}
        return steps.with_columns(columns | {TOKEN_MARKERS: pa.array(blocks, pa.list_(pa.string()))})


def marked(tokens: Tokens, name: str) -> NDArray[np.bool_]:
    """[tokens] Which are in that marker's block."""
    return np.asarray(tokens[TOKEN_MARKERS] == name, bool)


def _pieces(steps: Steps) -> list[Sequence[str]]:
    """The text of each position of each row. A policy without tokens has one, which is its action."""
    if "tokens" not in steps:
        return [["" if action is None else str(action)] for action in steps.arrow["action"].to_pylist()]
    if "token_texts" not in steps or (token_counts(steps, "token_texts") != token_counts(steps)).any():
        raise SparringError("learner.markers needs the column 'token_texts', with the text of each token.")
    return [texts or [] for texts in steps.arrow["token_texts"].to_pylist()]


def _text_of(match: re.Match[str] | None) -> str | None:
    return (match[min(match.re.groups, 1)] or "").strip() or None if match else None


def _blocks(pieces: Sequence[str], found: Mapping[str, re.Match[str]]) -> list[str | None]:
    names = sorted(found, key=lambda name: found[name].end())
    ends, starts = [found[name].end() for name in names], list(accumulate(map(len, pieces), initial=0))[:-1]
    return [[*names, None][bisect_right(ends, start)] for start in starts]


def _typed(name: str, texts: Sequence[str | None]) -> Any:
    if name in COLUMNS and COLUMNS[name].type == "flag":
        return np.array([text is not None for text in texts])
    return pa.array(texts, pa.string())
