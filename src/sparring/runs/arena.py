"""An arena's folder: a manifest, and the tables of each batch of games. The results are its only other state."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeFloat, NonNegativeInt, PositiveInt

from sparring.core.errors import SparringError
from sparring.core.specs import each_text, file_in
from sparring.runs.workspace import Described, absolute, numbered, remove_leftovers
from sparring.tables import Results, Steps

_TABLE = ".parquet"


class Entry(BaseModel):
    """A policy or a game.

    Attributes:
        table: Builds it again. None for an object that was made in Python.
        fingerprint: Of its settings and what the files that they name held, or of an object's source and state.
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
        location: Where the folder was, which says where the entries' files are after it has moved.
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

    def move_to(self, folder: Path) -> None:
        """Name each entry's files where they are, given that the arena is in this folder.

        Unlike a run's `Link`, it takes the file that moved along even if that was edited: a copy is its own project.
        """

        def moved(text: str) -> str:
            old = file_in(text) or re.sub(r"^\w{2,}:", "", text)
            if not (old.startswith(os.sep) and old.strip(os.sep)) or old.startswith("//"):
                return text
            return text.replace(old, str(next(filter(os.path.exists, self._places(Path(old), folder)), old)), 1)

        if self.location != str(folder):
            for entry in [*self.games, *self.entrants]:
                entry.table = each_text(entry.table, moved)
                entry.files = {moved(name): sha256 for name, sha256 in entry.files.items()}
        self.location = str(folder)

    def _places(self, path: Path, folder: Path) -> Iterator[Path]:
        """Where a file may be: moved along with the folder, left behind, or else under the same names further up."""
        if self.location:
            yield absolute(folder / os.path.relpath(path, self.location))
        yield path
        for start in range(1, len(path.parts)):
            yield from (parent.joinpath(*path.parts[start:]) for parent in folder.parents)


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
