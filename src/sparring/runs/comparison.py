"""One comparison's folder: a manifest, and a run for each variant and seed. The runs are its only other state."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, NonNegativeFloat, PositiveInt

from sparring.errors import SparringError
from sparring.files import read_json
from sparring.runs.contents import Links, named_then
from sparring.runs.folder import Run, named_in_first_release
from sparring.runs.inputs import Inputs
from sparring.runs.workspace import LOCK, Described
from sparring.specs import texts_in


class Cell(BaseModel):
    """One combination of the varied settings."""

    name: str
    folder: str = Field(pattern=r"^\w[\w.-]*$")
    settings: dict[str, Any]


class Grid(BaseModel):
    """All that decides what a comparison's runs learn. It holds the recipe itself, whose file may change."""

    recipe: dict[str, Any]
    settings: dict[str, Any]
    variants: list[Cell]

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.model_dump(), sort_keys=True).encode()).hexdigest()


class Manifest(Links):
    """`max_cost` is for all runs together, if a resume has changed that of the grid."""

    seeds: PositiveInt
    metric: str
    grid: Grid
    max_cost: NonNegativeFloat | None = None


class ComparedRun(Run):
    """Its place is the comparison's choice, so it starts among any files that the user has left there."""

    def check_free(self, *, force: bool) -> None:
        pass


class Comparison(Described[Manifest]):
    """The folder of a comparison."""

    holds, version, model = "comparison", 1, Manifest
    mark, file = "sparring-comparison", "comparison.json"

    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self.runs = self.path / "runs"

    def run(self, cell: Cell, seed: int) -> Run:
        return ComparedRun(self.runs / cell.folder / f"seed-{seed}")

    def started_runs(self, cell: Cell) -> dict[int, Run]:
        """By seed."""
        names = (path.name.removeprefix("seed-") for path in (self.runs / cell.folder).glob("seed-*"))
        seeds = sorted(int(name) for name in names if name.removeprefix("-").isdecimal())
        return {seed: run for seed in seeds if (run := self.run(cell, seed)).started()}

    def manifest(self) -> Manifest:
        manifest = super().manifest()
        if read_json(self.path / self.file).get("digest") != manifest.grid.digest():
            raise SparringError(
                f"The grid in {self.path / self.file} was changed after the comparison began. "
                "Undo the change, or start a new comparison."
            )
        return manifest

    def link_first_release(self, manifest: Manifest) -> None:
        """Copy what runs of release 0.1.0 stand on, so that the runs to come stand on the same."""
        if configs := [run.config() for run in self.own_runs() if not run.is_linked()]:
            named = named_in_first_release([manifest.grid.model_dump(), configs])
            known = {link.name for link in manifest.inputs}
            for name in {*texts_in(configs)} - known - named.keys():
                named_then(name)  # raises if it is lost
            new = {name: path for name, path in named.items() if name not in known}
            manifest.inputs += Inputs(self.path).links(self.path, new).inputs

    def commit(self, stage: Self) -> None:
        for run in self.own_runs():
            run.keep_first_release(stage.path / run.path.relative_to(self.path))
        super().commit(stage)

    def write_manifest(self, manifest: Manifest, **more: Any) -> None:
        super().write_manifest(manifest, digest=manifest.grid.digest(), **more)

    def own_runs(self) -> list[Run]:
        """Those of the grid, and no other that a user has put among them."""
        with suppress(SparringError):  # without a manifest that can be read, none is known to be ours
            manifest = super().manifest()
            first = int(manifest.grid.settings.get("seed", manifest.grid.recipe.get("seed", 0)))
            runs = (self.run(cell, first + n) for cell in manifest.grid.variants for n in range(manifest.seeds))
            return [run for run in runs if run.started()]
        return []

    def own_files(self) -> list[Path]:
        of_runs = [file for run in self.own_runs() for file in (*run.own_files(), run.path / LOCK)]
        return [*super().own_files(), *Inputs(self.path).own_files(), *of_runs]
