"""An arena's folder: a manifest, and the tables of each batch of games. The results are its only other state."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeFloat, NonNegativeInt, PositiveInt

from sparring.core.errors import SparringError
from sparring.runs.workspace import Described, numbered, remove_leftovers
from sparring.tables import Results, Steps

_TABLE = ".parquet"


class Entry(BaseModel):
    """A policy or a game.

    Attributes:
        table: Builds it again. None for an object that was made in Python.
        fingerprint: Of its settings, and of what the files that they name held.
        files: The hashes of further files that its code names or imports, by their paths.
    """

    name: str
    table: dict[str, Any] | None
    fingerprint: str
    files: dict[str, str] = {}


class Manifest(BaseModel):
    """All that an arena is, but for its games.

    Attributes:
        founders: How many the first entrants were, from whom partners are drawn.
        batches: How many are known to be saved, so that the loss of one shows.
        location: Where the folder was, which says where the entries' files are after an action.
    """

    games: list[Entry]
    entrants: list[Entry]
    founders: PositiveInt
    budget: PositiveInt
    seed: int
    split: str | None
    schedule: dict[str, Any]
    referee: dict[str, Any]  # the `RolloutConfig`, under the name that the format has for it
    max_cost: NonNegativeFloat | None = None
    batches: NonNegativeInt = 0
    location: str | None = None


class ArenaFolder(Described[Manifest]):
    holds, doing, version, model = "tournament", "playing", 1, Manifest
    mark, file = "sparring-arena", "arena.json"

    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self._results, self._steps = self.path / "results", self.path / "steps"

    def own_files(self) -> Iterable[Path]:
        return [*self._batches(), *numbered(self._steps, _TABLE), *super().own_files()]

    def results(self) -> Results | None:
        """Of all batches. A kill can leave one more file of steps than of results, but no more."""
        expected = max([self.manifest().batches, *(int(file.stem) for file in numbered(self._steps, _TABLE))])
        files = self._batches()
        present = {int(file.stem) for file in files}
        if lost := set(range(max(expected, len(files)))) - present:
            raise SparringError(f"{self._results} has lost a file: {min(lost):06}{_TABLE}. Restore it.")
        return Results.joined([Results.read(file) for file in files]) if files else None

    def step_files(self) -> list[Path]:
        """Of the batches that count."""
        return [path for batch in self._batches() if (path := self._steps / batch.name).exists()]

    def append(self, steps: Steps, results: Results, manifest: Manifest) -> None:
        """A batch counts once its results are there."""
        number = len(self._batches())
        for folder, table in [(self._steps, steps), (self._results, results)]:
            remove_leftovers(folder)
            table.write(folder / f"{number:06}{_TABLE}", force=True)
        manifest.batches = number + 1
        self.write_manifest(manifest)

    def _batches(self) -> list[Path]:
        return numbered(self._results, _TABLE)
