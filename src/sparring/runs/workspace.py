"""What the folders of runs, comparisons and arenas have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from sparring.errors import SparringError
from sparring.files import PARTIAL, check_version, read_json, remove, write_json, writing

REPORT = "report.html"
SNAPSHOT = "<!-- unfinished -->"  # opens a report that was asked for before the work had ended
_LOCK = ".lock"
_Manifest = TypeVar("_Manifest", bound=BaseModel)


class Workspace(ABC):
    """A folder that one process at a time works in."""

    holds: str  # its name in messages
    doing = "training"

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.report = self.path / REPORT

    @abstractmethod
    def started(self) -> bool:
        """Whether the folder bears this kind's mark. A stranger's file of the same name does not."""

    def check_free(self, *, force: bool) -> None:
        """Raise unless new work may start here. Even `force` only ever replaces work of the same kind."""
        if self.path.exists() and not self.path.is_dir():
            raise SparringError(f"{self.path} is a file. A {self.holds} needs a folder.")
        if self.started():
            if not force:
                raise SparringError(
                    f"{self.path} already holds a {self.holds}. Continue it with --resume, choose another --out, "
                    "or pass --force to replace it."
                )
        elif any(path.name != _LOCK and not path.name.endswith(PARTIAL) for path in self.path.glob("*")):
            raise SparringError(f"{self.path} is not empty, and holds no {self.holds}. Choose a new or empty folder.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second process out. The system frees the lock when its holder dies."""
        lock = FileLock(self.path / _LOCK, blocking=False)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise SparringError(f"Another process is {self.doing} in {self.path}.") from None
        try:
            yield
        finally:
            lock.release()


class Described(Workspace, Generic[_Manifest]):
    """A folder with a manifest in JSON, which holds its `mark` and its `version`."""

    file: str
    mark: str
    version: int
    model: type[_Manifest]

    def started(self) -> bool:
        return (path := self.path / self.file).is_file() and self.mark.encode() in path.read_bytes()

    def manifest(self) -> _Manifest:
        if not self.started():
            raise SparringError(f"There is no {self.holds} in {self.path}. Start one with --out.")
        content = read_json(path := self.path / self.file)
        check_version(path, content, self.version)
        try:
            return self.model.model_validate(content)
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            raise SparringError(f"{path} is damaged: {key} is missing or wrong.") from error

    def write_manifest(self, manifest: _Manifest, **more: Any) -> None:
        remove_leftovers(self.path)
        write_json(
            self.path / self.file, {"format": self.mark, "version": self.version, **manifest.model_dump(), **more}
        )


def remove_leftovers(folder: Path) -> None:
    """Delete what a killed process was in the middle of writing or deleting."""
    for leftover in folder.glob(f".*{PARTIAL}"):
        remove(leftover)
