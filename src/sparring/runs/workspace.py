"""What the folders of runs and of comparisons have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from sparring.errors import SparringError
from sparring.files import PARTIAL, remove, writing

_LOCK = ".lock"


class Workspace(ABC):
    """A folder that one process at a time trains in, and that ends up with a report."""

    holds: str  # its name in messages

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.report = self.path / "report.html"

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
        """Keep a second trainer out. The system frees the lock when its holder dies."""
        lock = FileLock(self.path / _LOCK, blocking=False)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise SparringError(f"Another process is training in {self.path}.") from None
        try:
            yield
        finally:
            lock.release()


def remove_leftovers(folder: Path) -> None:
    """Delete what a killed process was in the middle of writing or deleting."""
    for leftover in folder.glob(f".*{PARTIAL}"):
        remove(leftover)
