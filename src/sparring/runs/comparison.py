"""One comparison's folder: a manifest, and a run for each variant and seed. The runs are its only other state."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, PositiveInt

from sparring.errors import SparringError
from sparring.files import read_json, remove
from sparring.runs.folder import Run
from sparring.runs.workspace import Described, remove_leftovers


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


class Manifest(BaseModel):
    seeds: PositiveInt
    metric: str
    grid: Grid


class Comparison(Described[Manifest]):
    """The folder of a comparison."""

    holds, version, model = "comparison", 1, Manifest
    mark, file = "sparring-comparison", "comparison.json"

    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self.runs = self.path / "runs"

    def run(self, cell: Cell, seed: int) -> Run:
        return Run(self.runs / cell.folder / f"seed-{seed}")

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

    def write_manifest(self, manifest: Manifest, **more: Any) -> None:
        super().write_manifest(manifest, digest=manifest.grid.digest(), **more)

    def clear(self) -> None:
        """The manifest stays until a new one replaces it, so a kill leaves no run under another grid's name."""
        remove_leftovers(self.path)
        for path in (self.report, self.runs):
            remove(path)
