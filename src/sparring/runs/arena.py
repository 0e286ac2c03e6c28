"""An arena's folder: a manifest, and the tables of each batch of games. The results are its only other state."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveInt

from sparring.errors import SparringError
from sparring.files import remove
from sparring.runs.workspace import Described, remove_leftovers
from sparring.tables import Results, Steps


class Entry(BaseModel):
    """A policy or a game.

    Attributes:
        table: Builds it again. None for an object that was made in Python.
        fingerprint: Of its settings, and of what the files that they name held.
    """

    name: str
    table: dict[str, Any] | None
    fingerprint: str


class Manifest(BaseModel):
    """`founders` counts the first entrants, from whom partners are drawn."""

    games: list[Entry]
    entrants: list[Entry]
    founders: PositiveInt
    budget: PositiveInt
    seed: int
    split: str | None
    schedule: dict[str, Any]
    referee: dict[str, Any]


class ArenaFolder(Described[Manifest]):
    holds, doing, version, model = "tournament", "playing", 1, Manifest
    mark, file = "sparring-arena", "arena.json"

    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self._results, self._steps = self.path / "results", self.path / "steps"

    def results(self) -> Results | None:
        files = self._batches()
        if files and int(files[-1].stem) != len(files) - 1:
            raise SparringError(f"{self._results} has lost a file: their numbers have a gap. Restore it.")
        return Results.joined([Results.read(file) for file in files]) if files else None

    def step_files(self) -> list[Path]:
        """Of the batches that count."""
        return [path for batch in self._batches() if (path := self._steps / batch.name).exists()]

    def append(self, steps: Steps, results: Results) -> None:
        """A batch counts once its results are there."""
        name = f"{len(self._batches()):06}.parquet"
        for folder, table in [(self._steps, steps), (self._results, results)]:
            remove_leftovers(folder)
            table.write(folder / name, force=True)

    def clear(self) -> None:
        remove_leftovers(self.path)
        for path in (self._results, self._steps, self.report):
            remove(path)

    def _batches(self) -> list[Path]:
        return sorted(path for path in self._results.glob("*.parquet") if path.stem.isdecimal())
