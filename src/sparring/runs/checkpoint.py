from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from sparring.errors import unknown
from sparring.files import check_version, read_json, write_json

VERSION = 1
MANIFEST = "checkpoint.json"
ROLES = "roles"
_LANES = "lanes.json"


@dataclass(frozen=True)
class Checkpoint:
    """A folder with the policy after some update, what training needs to go on, and a manifest."""

    path: Path

    @cached_property
    def manifest(self) -> dict[str, Any]:
        manifest = read_json(self.path / MANIFEST)
        check_version(self.path / MANIFEST, manifest, VERSION)
        return manifest

    @property
    def update(self) -> int:
        return self.manifest["update"]

    @property
    def score(self) -> float | None:
        """How well it did in evaluation (higher is better), if it was evaluated."""
        return self.manifest["score"]

    @property
    def policy(self) -> dict[str, Any]:
        """The table that builds the saved policy. On disk "." stands for this folder, so it can be moved."""
        return {key: str(self.path) if value == "." else value for key, value in self.manifest["policy"].items()}

    @property
    def strategies(self) -> Path:
        """The file with the policy's probabilities in the games that were judged exactly, if there were any."""
        return self.path / "strategies.json"

    @property
    def pool(self) -> Path:
        return self.path / "pool.json"

    def read_pool(self) -> dict[str, Any]:
        check_version(self.pool, state := read_json(self.pool), VERSION)
        return state

    def write_pool(self, state: dict[str, Any]) -> None:
        write_json(self.pool, {"version": VERSION, **state})

    def read_lanes(self) -> dict[str, Any]:
        """The episodes that were in progress, if any were."""
        if not (path := self.path / _LANES).exists():
            return {}
        check_version(path, state := read_json(path), VERSION)
        return state

    def write_lanes(self, state: dict[str, Any]) -> None:
        if state:
            write_json(self.path / _LANES, {"version": VERSION, **state})

    def role(self, name: str) -> "Checkpoint":
        """Of a run that trains several roles, the part that holds one."""
        if not (self.path / ROLES / name / MANIFEST).is_file():
            raise unknown(f"role in {self.path},", name, [folder.name for folder in self.path.glob(f"{ROLES}/*")])
        return Checkpoint(self.path / ROLES / name)

    def write_manifest(self, **content: Any) -> None:
        write_json(self.path / MANIFEST, {"version": VERSION, **content})
