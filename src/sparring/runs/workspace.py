"""The base class of the folders of runs, comparisons, arenas and exports: locking, staging and safe replacement."""

import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from sparring.core.errors import SparringError
from sparring.core.io import PARTIAL, atomic, check_version, read_json, remove, write_json, writing

REPORT = "report.html"
SNAPSHOT = "<!-- unfinished -->"  # opens a report that was asked for before the work had ended
LEDGER = "api-usage"  # the folder with what a job has spent, and the replies that it has paid for
LOCK = ".lock"
INPUTS = "inputs"  # the folder with the copies of the stored policies that the work uses
CONTENTS = "sparring.json"  # lists the files of a checkpoint, an export or a copy
STAGE = f".next{PARTIAL}"  # new work, until it has shown that it works
_COMMITTED = ".next"  # the same from then on, while it is moved into place
_REPLACED = ".replaced.json"  # inside that: the old work's files, until they are deleted
_LEFTOVER = re.compile(r"\.(.+\.\d+|\d{6,}|\.?next|.*-[0-9a-f]{12})")  # of a write, a checkpoint, a stage or a copy
_Record = TypeVar("_Record", bound=BaseModel)


class Damaged(SparringError):
    """A stored file is missing, or no longer holds what was written."""


class Workspace(ABC):
    """A folder that one process at a time works in. A user's own files may lie anywhere in it, and are left alone."""

    holds: str  # its name in messages
    doing = "training"
    instead = "Continue it with --resume, choose another --out, or pass --force to replace it."

    def __init__(self, path: str | Path) -> None:
        self.path = absolute(path)  # a user's code may change the working directory
        self.report, self.ledger = self.path / REPORT, self.path / LEDGER
        self._next_ledger = self.ledger / "next"

    @abstractmethod
    def started(self) -> bool:
        """Whether the folder bears this kind's mark. A stranger's file of the same name does not."""

    def own_files(self) -> Iterable[Path]:
        """Every file that the work has written here."""
        replies = self.ledger.glob(f"replies/{'[0-9a-f]' * 64}.json")
        return [*filter(is_report, [self.report]), self.ledger / "spent.json", *replies]

    def ledger_of_new_work(self) -> Path:
        """Where new work records its API spending: outside the stage, as a start that fails has paid too."""
        return self._next_ledger if self.started() else self.ledger

    def check_free(self, *, force: bool) -> None:
        """Raise unless new work may start here. Even `force` only ever replaces work of the same kind."""
        if self.path.exists() and not self.path.is_dir():
            raise SparringError(f"{self.path} is a file. The {self.holds} needs a folder.")
        if self.started() or self.half_replaced():
            if not force:
                article = "an" if self.holds[0] in "aeiou" else "a"
                raise SparringError(f"{self.path} already holds {article} {self.holds}. {self.instead}")
        elif any(path.name not in (LOCK, LEDGER) and not path.name.endswith(PARTIAL) for path in self.path.glob("*")):
            raise SparringError(f"{self.path} is not empty, and holds no {self.holds}. Choose a new or empty folder.")

    def refuse_to_replace(self, inputs: Iterable[Path]) -> None:
        """Raise if one of these files or folders would go with the old work. The new work takes over its copies."""
        own = [file.resolve() for file in self.own_files() if file.exists()] if self.started() else []
        top, copies = self.path.resolve(), (self.path / INPUTS).resolve()
        for path in (path.resolve() for path in inputs):
            if path not in top.parents and copies not in path.parents and any(x.is_relative_to(path) for x in own):
                raise SparringError(f"It needs {path}, which --force would delete. Choose another --out.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second process out. The system frees the lock when its holder dies."""
        lock = FileLock(self.path / LOCK, blocking=False)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise SparringError(f"Another process is {self.doing} in {self.path}.") from None
        try:
            self._finish_commit()
            yield
        finally:
            lock.release()

    @contextmanager
    def claimed(self, *, force: bool) -> Iterator[None]:
        """Lock the folder for new work. If that comes to nothing, no new folder is left behind."""
        self.check_free(force=force)
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        with self.locked():
            try:
                self.check_free(force=force)  # again, now that nobody else can start here
                yield
            finally:
                if [path.name for path in self.path.glob("*")] == [LOCK]:
                    with suppress(OSError):
                        (self.path / LOCK).unlink()
                        for folder in made:
                            folder.rmdir()

    @contextmanager
    def staged(self) -> Iterator[Self]:
        """A hidden folder for new work, which is thrown away unless it is committed. The lock must be held."""
        stage = type(self)(self.path / STAGE)
        with writing(stage.path):
            remove_leftovers(self.path)
            stage.path.mkdir()
        try:
            yield stage
        finally:
            remove(stage.path)

    def commit(self, stage: Self) -> None:
        """Replace the work in this folder with the staged one. After a kill, the next lock finishes that."""
        old = {file for file in self.own_files() if os.path.lexists(file)} if self.started() else set()
        refuse_overlap(stage.path, self.path, old)
        write_json(stage.path / _REPLACED, sorted(str(file.relative_to(self.path)) for file in old))
        with writing(self.path):
            stage.path.rename(self.path / _COMMITTED)
        self._finish_commit()

    def half_replaced(self) -> bool:
        """Whether a commit is under way, or was cut short. The folder then has files of both the old and the new."""
        return (self.path / _COMMITTED).is_dir()

    def settle(self) -> None:
        """Before reading, finish a commit that was cut short. Taking the lock does that."""
        if self.half_replaced():
            with self.locked():
                pass

    def _finish_commit(self) -> None:
        if not self.half_replaced():
            return
        new = self.path / _COMMITTED
        with writing(self.path):
            if (new / _REPLACED).exists():
                delete((self.path / name for name in read_json(new / _REPLACED)), self.path)
                (new / _REPLACED).unlink()
            move_files(new, self.path)
            move_files(self._next_ledger, self.ledger)
            remove(self._next_ledger)
            remove(new)


class Described(Workspace, Generic[_Record]):
    """A folder with a manifest in JSON, which holds its `mark` and its `version`."""

    file: str
    mark: str
    version: int
    model: type[_Record]

    def started(self) -> bool:
        path = self.path / self.file
        return path.is_file() and self.mark.encode() in path.read_bytes()

    def own_files(self) -> Iterable[Path]:
        return [*super().own_files(), self.path / self.file]

    def manifest(self) -> _Record:
        self.settle()
        if not self.started():
            raise SparringError(f"There is no {self.holds} in {self.path}. Start one with --out.")
        return read_record(self.path / self.file, self.model, self.version)

    def write_manifest(self, manifest: _Record, **more: Any) -> None:
        remove_leftovers(self.path)
        stamp = {"format": self.mark, "version": self.version}
        write_json(self.path / self.file, stamp | manifest.model_dump() | more)


def read_stored(path: Path) -> Any:
    """A JSON file that we wrote."""
    try:
        return read_json(path)
    except SparringError as error:
        raise Damaged(str(error)) from error


def read_record(path: Path, model: type[_Record], newest: int) -> _Record:
    """Read a versioned JSON file. A damaged one raises `Damaged`, which one from a later release does not."""
    content = read_stored(path)
    if not (isinstance(content, dict) and "version" in content):
        raise Damaged(f"{path} is damaged: it has no format version.")
    check_version(path, content, newest)
    try:
        return model.model_validate(content)
    except ValidationError as error:
        raise Damaged(f"{path} is damaged: {what_is_wrong(error)}") from error


def what_is_wrong(error: ValidationError) -> str:
    """The first fault in a stored file, as the end of a sentence."""
    return f"{'.'.join(map(str, error.errors()[0]['loc']))} is missing or wrong."


def is_report(path: Path) -> bool:
    """Whether a file is a page that Sparring wrote, and not a user's own of the same name."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return " · Sparring</title>".encode() in file.read(4096)


def absolute(path: str | Path) -> Path:
    """The absolute path. Unlike `resolve`, it keeps the name of a symlink."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def numbered(folder: Path, suffix: str = "") -> list[Path]:
    """The entries that are named just as we name them, as in 000023.parquet, by their numbers."""
    name = re.compile(rf"([0-9]{{6}}|[1-9][0-9]{{6,}}){re.escape(suffix)}")
    return sorted((path for path in folder.glob("*") if name.fullmatch(path.name)), key=lambda path: int(path.stem))


def files_in(folder: Path) -> list[Path]:
    """The files at any depth, relative to the folder."""
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())


def move_files(source: Path, target: Path) -> None:
    """Move files into a folder that may hold others. Their list goes first, so it shows what has not arrived."""
    for file in sorted(files_in(source), key=lambda file: file.name != CONTENTS):
        (target / file).parent.mkdir(parents=True, exist_ok=True)
        if file.name != LOCK or not (target / file).exists():
            shutil.move(source / file, target / file)


def refuse_overlap(source: Path, target: Path, replaced: Collection[Path] = ()) -> None:
    """Raise if moving the files of one folder into another would replace a file of the user's."""
    for place in (target / file for file in files_in(source) if file.name != LOCK):
        if os.path.lexists(place) and place not in replaced:
            raise SparringError(f"{place} is in the way, and is not ours to replace. Move it elsewhere.")


@contextmanager
def merged_into(path: Path) -> Iterator[Path]:
    """As `atomic`, unless a user's files have kept a folder there. The new files then join them."""
    whole = path.with_name(f".{path.name}{PARTIAL}") if path.is_dir() else path
    with atomic(whole) as scratch:
        yield scratch
    if whole != path:
        with writing(path):
            move_files(whole, path)
            remove(whole)


def delete(files: Iterable[Path], top: Path) -> None:
    """Delete these files, and the folders below `top` that they leave empty."""
    for file in [*files]:
        file.unlink(missing_ok=True)
        for folder in file.relative_to(top).parents[:-1]:
            with suppress(OSError):
                (top / folder).rmdir()


def leftovers(folder: Path) -> list[Path]:
    """What a killed process was in the middle of writing or deleting."""
    return [path for path in folder.glob(f".*{PARTIAL}") if _LEFTOVER.fullmatch(path.name.removesuffix(PARTIAL))]


def remove_leftovers(folder: Path) -> None:
    for path in leftovers(folder):
        remove(path)
