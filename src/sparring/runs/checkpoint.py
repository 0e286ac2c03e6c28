from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from sparring.core.errors import unknown
from sparring.core.io import check_version, read_json, remove, write_json, writing
from sparring.runs.contents import MANIFEST, Damaged, contents_of, read_record, relocated, written_files
from sparring.runs.workspace import CONTENTS, delete, files_in

VERSION = 1
ROLES = "roles"
_LANES = "lanes.json"


class _Manifest(BaseModel, extra="allow"):
    update: int
    score: float | None
    keep: bool
    policy: dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    """A folder with the policy after some update, what training needs to go on, and a manifest."""

    path: Path

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return dict(read_record(self.path / MANIFEST, _Manifest, VERSION))

    @property
    def readable(self) -> bool:
        try:
            return bool(self.manifest)
        except Damaged:
            return False

    @property
    def config(self) -> dict[str, Any]:
        """The settings that it was trained with, each of the user's files named where it is now."""
        home, contents = contents_of(self.path)
        return contents.rebased(self.manifest.get("config", {}), home)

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
        table = relocated(self.manifest["policy"], self.path)
        return {key: str(self.path) if value == "." else value for key, value in table.items()}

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

    def has_remains(self) -> bool:
        """Whether a checkpoint was here, however damaged it is."""
        return any((self.path / name).is_file() for name in (MANIFEST, CONTENTS, "learner.json"))

    def delete(self) -> None:
        """A user's files stay, in what is then no checkpoint."""
        own = written_files(self.path)
        if {self.path / file for file in files_in(self.path)} <= set(own):
            remove(self.path)
        else:
            delete(own, self.path.parent)

    def set_aside(self) -> None:
        """Keep a damaged one under another name, as some of it may be of use."""
        aside, own = self.path.with_suffix(".damaged"), written_files(self.path)
        with writing(aside):
            for file in filter(Path.exists, own):
                (moved := aside / file.relative_to(self.path)).parent.mkdir(parents=True, exist_ok=True)
                file.replace(moved)
            delete(own, self.path.parent)

    def write_manifest(self, **content: Any) -> None:
        write_json(self.path / MANIFEST, {"version": VERSION, **content})
