"""The rows that a task poses, in its train and test splits."""

import logging
from collections.abc import Callable, Collection
from copy import deepcopy
from pathlib import Path
from typing import Any

from sparring.errors import SparringError, crashes_explained
from sparring.games.tasks.references import fingerprint, is_code, keep, recall, refer, resolve
from sparring.games.tasks.rows import Row, as_row, read_rows
from sparring.seeds import derive, uniform
from sparring.tables.storage import naming

Check = Callable[[Row], str]  # raises if the row is unfit, or else gives the text by which equal tasks are known


class Splits:
    """Each is a list of numbered rows, or a function that makes a row from a seed.

    Attributes:
        table: The settings that give the same rows again.
    """

    def __init__(self, data: Any, test: Any, prompt: str, expected: Collection[str], check: Check) -> None:
        self._prompt, self._expected, self._check = prompt, expected, check
        self.table: dict[str, Any] = {}
        self._sets: dict[str, Any] = {"train": self._load("data", data)}
        train = self._sets["train"]
        if isinstance(test, int | float):
            self.table["test"] = test
            self._sets = _divided(train, test)
        elif test is not None:
            self._sets["test"] = self._load("test", test)
            _warn_of_overlap(train, self._sets["test"])
        elif callable(train):
            self._sets["test"] = train
        self.names = tuple(self._sets)
        if fixed := [[row for _, _, row in rows] for rows in self._sets.values() if not callable(rows)]:
            self.table["checksum"] = fingerprint(fixed)

    def count(self, split: str) -> int | None:
        return None if callable(self._sets[split]) else len(self._sets[split])

    def keys(self, split: str) -> list[str] | None:
        return None if callable(self._sets[split]) else [key for _, key, _ in self._sets[split]]

    def pose(self, split: str, seed: int) -> tuple[str, Row]:
        """A task's name, and a copy of its row that the episode is free to change."""
        if callable(rows := self._sets[split]):
            number = derive("task", seed) % 2**31 * 2 + (split == "test")  # no seed is in both, and NumPy takes each
            row = as_row(rows(number), self._prompt)
        else:
            number, _, row = rows[seed % len(rows)]
        return f"{split}-{number}", deepcopy(row)

    def _load(self, setting: str, spec: Any) -> Any:
        source = resolve(spec)
        if callable(source):
            self.table[setting] = refer(spec)
            self._check(as_row(_first(source), self._prompt))
            return source
        rows = read_rows(source, self._prompt, self._expected)
        if isinstance(source, str | Path):
            self.table[setting] = str(Path(source).expanduser().resolve())
        else:
            self.table[setting] = refer(spec) if is_code(recall(spec)) else keep(f"rows-{fingerprint(rows)}", rows)
        with naming(source):
            return [(number, self._checked(number, row), row) for number, row in enumerate(rows, 1)]

    def _checked(self, number: int, row: Row) -> str:
        try:
            return self._check(row)
        except SparringError as error:
            raise SparringError(f"Row {number}: {error}") from error


def _first(make: Callable[[int], Any]) -> Any:
    with crashes_explained("A function as data must make one row from a seed, but:"):
        return make(0)


def _divided(rows: Any, fraction: float) -> dict[str, Any]:
    """By the prompt alone, so that no row changes sides when others are added or moved."""
    if callable(rows):
        raise SparringError("A function as data has a test split already, made from other seeds. Leave `test` out.")
    if not 0 < fraction < 1:
        raise SparringError(f"`test` is a file, or a fraction between 0 and 1, not {fraction}.")
    sets: dict[str, Any] = {"train": [], "test": []}
    for number, key, row in rows:
        sets["test" if uniform(fingerprint(key)) < fraction else "train"].append((number, key, row))
    for name in (name for name, members in sets.items() if not members):
        raise SparringError(
            f"With test = {fraction}, none of the {len({key for _, key, _ in rows})} different prompts falls in the "
            f"{name} split. Add prompts, change the fraction, or name a file of test rows."
        )
    return sets


def _warn_of_overlap(train: Any, test: Any) -> None:
    if not callable(train) and not callable(test):
        trained = {key for _, key, _ in train}
        if shared := sum(key in trained for _, key, _ in test):
            logging.getLogger("sparring").warning("%d of %d test prompts are also trained on.", shared, len(test))
