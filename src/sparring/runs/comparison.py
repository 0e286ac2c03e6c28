"""One comparison's folder: a manifest, and a run for each variant and seed. The runs are its only other state."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from sparring.errors import SparringError
from sparring.files import check_version, read_json, remove, write_json
from sparring.runs.folder import Run
from sparring.runs.workspace import Workspace, remove_leftovers

VERSION = 1
_MARK = "sparring-comparison"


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


class Comparison(Workspace):
    """The folder of a comparison."""

    holds = "comparison"

    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self.runs = self.path / "runs"
        self._manifest = self.path / "comparison.json"

    def started(self) -> bool:
        return self._manifest.is_file() and _MARK.encode() in self._manifest.read_bytes()

    def run(self, cell: Cell, seed: int) -> Run:
        return Run(self.runs / cell.folder / f"seed-{seed}")

    def manifest(self) -> Manifest:
        if not self.started():
            raise SparringError(f"There is no comparison in {self.path}. Start one with --out.")
        content = read_json(self._manifest)
        check_version(self._manifest, content, VERSION)
        try:
            manifest = Manifest.model_validate(content)
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            raise SparringError(f"{self._manifest} is damaged: {key} is missing or wrong.") from error
        if content.get("digest") != manifest.grid.digest():
            raise SparringError(
                f"The grid in {self._manifest} was changed after the comparison began. "
                "Undo the change, or start a new comparison."
            )
        return manifest

    def write_manifest(self, manifest: Manifest) -> None:
        remove_leftovers(self.path)
        content = {"format": _MARK, "version": VERSION, **manifest.model_dump(), "digest": manifest.grid.digest()}
        write_json(self._manifest, content)

    def clear(self) -> None:
        """The manifest stays until a new one replaces it, so a kill leaves no run under another grid's name."""
        remove_leftovers(self.path)
        for path in (self.report, self.runs):
            remove(path)
