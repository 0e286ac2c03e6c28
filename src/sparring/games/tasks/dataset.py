"""The rows that a task poses, in its train and test splits."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from itertools import chain
from pathlib import Path
from typing import Any

from sparring.core.errors import SparringError, crashes_explained, crashes_ignored
from sparring.core.redaction import redactor
from sparring.core.seeding import derive, uniform
from sparring.core.user_code import is_ours
from sparring.games.holdout import task_key
from sparring.games.messages import Message
from sparring.games.tasks.references import fingerprint, is_code, keep, recall, refer, resolve
from sparring.games.tasks.rows import Row, as_row, id_of, read_rows
from sparring.games.tasks.views import chat_view
from sparring.tables.io import files_of, naming

Check = Callable[[Row], str]  # raises if the row is unfit, or else gives the text by which equal tasks are known
Opening = Callable[[Row], list[Message]]
_DRAWS = 1000
_FEW_PROMPTS = 10
_SAMPLE = 128  # rows, among which a function with up to 2,000 prompts repeats one 98 times in 100
_TEST_SHARE = 0.2


class Splits:
    """A task's data sets. Each is a list of numbered rows, or a function that makes a row from a seed.

    Attributes:
        table: The settings that give the same rows again.
    """

    def __init__(
        self, data: Any, test: Any, prompt: str, expected: Collection[str], check: Check, opening: Opening
    ) -> None:
        self._prompt, self._expected, self._check, self._opening = prompt, expected, check, opening
        self.table: dict[str, Any] = {}
        self._sets: dict[str, Any] = {"train": self._load("data", data)}
        train = self._sets["train"]
        self._border: float | None = None
        if isinstance(test, int | float):
            self.table["test"] = test
            self._sets = _divided(train, test)
        elif test is not None:
            self._sets["test"] = self._load("test", test)
        elif callable(train):
            self._sets["test"] = train
            self._border = None if is_ours(train) else self._find_border(train)
        self.names = tuple(self._sets)
        fixed = {name: [row for _, _, row in rows] for name, rows in self._sets.items() if not callable(rows)}
        self._ids = {name: _ids(name, {number: row for number, _, row in self._sets[name]}) for name in fixed}
        if fixed:
            self.table["checksum"] = fingerprint(list(fixed.values()))
        self._keys = {name: [*map(self._question, rows)] for name, rows in fixed.items()}
        self._by_question = _tell_apart([*chain(*self._keys.values())], [*chain(*fixed.values())])
        if not self._by_question:
            self._keys = {name: [*map(fingerprint, rows)] for name, rows in fixed.items()}
        self._listed = frozenset(chain(*self._keys.values()))

    def count(self, split: str) -> int | None:
        return None if callable(self._sets[split]) else len(self._sets[split])

    def keys(self, split: str) -> list[str] | None:
        """For each row of a list, the text by which it is known in other splits and in transcripts."""
        return self._keys.get(split)

    def pose(self, split: str, seed: int) -> tuple[str, Row]:
        """A task's id, and a copy of its row that the episode is free to change."""
        rows = self._sets[split]
        if callable(rows):
            number, row = self._made(rows, split, seed)
            return f"{split}-{number}", deepcopy(row)  # nothing shows that the function's own ids are distinct
        _, _, row = rows[seed % len(rows)]
        return self._ids[split][seed % len(rows)], deepcopy(row)

    def _made(self, make: Callable[[int], Any], split: str, seed: int) -> tuple[int, Row]:
        """A row that belongs to the other split is drawn again."""
        for _ in range(_DRAWS):
            seed = derive("task", seed)
            number = seed % 2**31 * 2 + (split == "test")  # no seed is in both, and NumPy takes each
            row = as_row(make(number), self._prompt)
            if self._belongs(row, split):
                return number, row
        raise SparringError(f"The function for the {split} split makes only rows that the other split has too.")

    def _belongs(self, row: Row, split: str) -> bool:
        if self._border is not None:
            return (_rank(self._question(row)) < self._border) == (split == "test")
        return not self._listed or (self._question(row) if self._by_question else fingerprint(row)) not in self._listed

    def _find_border(self, make: Callable[[int], Any]) -> float | None:
        """Other seeds are no other tasks if a function repeats its prompts. Those that rank below this are the test."""
        prompts = []
        for number in range(_SAMPLE):
            with crashes_ignored():  # it is reported in the episode that meets it
                prompts.append(self._question(as_row(make(derive("sample", number) % 2**32), self._prompt)))
        ranks = sorted(map(_rank, set(prompts)))
        return ranks[int(_TEST_SHARE * len(ranks))] if _FEW_PROMPTS <= len(ranks) < len(prompts) else None

    def _question(self, row: Row) -> str:
        """What the agent is first to answer, whatever the system prompt or the examples before it."""
        said = [message for message in self._opening(row) if message.role != "system"]
        if not said:  # a simulated user opens
            return self._check(row)
        return task_key(chat_view("", said).observation)

    def _load(self, setting: str, spec: Any) -> Any:
        source = resolve(spec)
        if callable(source):
            self.table[setting] = refer(spec)
            self._check(as_row(_first(source), self._prompt))
            return source
        rows = read_rows(source, self._prompt, self._expected)
        if isinstance(source, str | Path):
            self.table[setting] = str(Path(source).expanduser().resolve())
        elif files := files_of(source):
            self.table[setting] = [str(file.resolve()) for file in files]
        else:
            self.table[setting] = refer(spec) if is_code(recall(spec)) else keep(f"rows-{fingerprint(rows)}", rows)
        with naming(source):
            return [(number, self._checked(number, row), row) for number, row in enumerate(rows, 1)]

    def _checked(self, number: int, row: Row) -> str:
        try:
            return self._check(row)
        except SparringError as error:
            raise SparringError(f"Row {number}: {error}") from error


def _ids(split: str, rows: Mapping[int, Row]) -> list[str]:
    """Each row's own id, or else its place, as `train-3`. Statistics go by these, so a repeated id gets both."""
    hide, places = redactor(), [f"{split}-{number}" for number in rows]
    ids = [hide(id_of(row) or place) for row, place in zip(rows.values(), places, strict=True)]
    while len(counts := Counter(ids)) < len(ids):
        ids = [f"{own} ({place})" if counts[own] > 1 else own for own, place in zip(ids, places, strict=True)]
    return ids


def _first(make: Callable[[int], Any]) -> Any:
    with crashes_explained("A function as data must make one row from a seed, but:"):
        return make(0)


def _rank(prompt: str) -> float:
    return uniform(fingerprint(prompt))


def _divided(rows: Any, fraction: float) -> dict[str, Any]:
    """By the prompt alone, so that no row changes sides when others are added or moved."""
    if callable(rows):
        raise SparringError("A function as data has a test split already, made from other seeds. Leave `test` out.")
    if not 0 < fraction < 1:
        raise SparringError(f"`test` is a file, or a fraction between 0 and 1, not {fraction}.")
    sets: dict[str, Any] = {"train": [], "test": []}
    for number, key, row in rows:
        sets["test" if _rank(key) < fraction else "train"].append((number, key, row))
    if not all(sets.values()):
        name = "test" if sets["train"] else "train"
        raise SparringError(
            f"With test = {fraction}, none of the {len({key for _, key, _ in rows})} different prompts falls in the "
            f"{name} split. Add prompts, change the fraction, or name a file of test rows."
        )
    return sets


def _tell_apart(prompts: list[str], rows: list[Row]) -> bool:
    """Whether the prompts are the tasks. They are not where many rows share a few, as in "Guess my number"."""
    distinct = len(set(prompts))
    return distinct >= _FEW_PROMPTS or (distinct > 1 and 2 * distinct >= len(set(map(fingerprint, rows))))
