"""Pinned inputs: a job's own copies of the stored policies that it uses, which no change to an original reaches.

While a job is built, `pinning` notes which stored policy each name stands for. `Inputs` then copies those into the
job's folder, and on a resume `pinning` makes the same names stand for the copies.
"""

import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sparring.core.errors import SparringError
from sparring.core.io import PARTIAL, remove, writing
from sparring.core.specs import file_in, files_named, split_call, texts_in
from sparring.core.user_files import is_installed, source_of
from sparring.runs.contents import (
    FIRST_RELEASE,
    Hashed,
    Link,
    Links,
    contents_of,
    digest,
    has_digest,
    names_in,
    policy_files,
    source_hash,
    stands_on,
    write_contents,
    written_files,
)
from sparring.runs.workspace import CONTENTS, INPUTS, absolute, files_in, move_files

LARGE = 2**24  # bytes; a smaller file is copied, since a hard link would share what is written over the original


@dataclass
class Pins:
    """The paths that the names of stored policies stand for within one job, and which of them it has used."""

    known: dict[str, str]
    used: dict[str, Path] = field(default_factory=dict)


_PINS: ContextVar[Pins | None] = ContextVar("pins", default=None)


@contextmanager
def pinning(known: Mapping[str, str] | None = None) -> Iterator[Pins]:
    """Inside, each known name stands for its path, and any other for what it stood for when it was first used.

    By default the names are known that were known outside.
    """
    pins = Pins(dict(_known() if known is None else known))
    token = _PINS.set(pins)
    try:
        yield pins
    finally:
        _PINS.reset(token)


def pinned(name: str, find: Callable[[], Path | None]) -> Path | None:
    """The stored policy that a name stands for. Every name of one is looked up through here."""
    pins = _PINS.get()
    if not pins:
        return find()
    path = Path(pins.known[name]) if name in pins.known else find()
    if path:
        for spelling in (name, str(path.resolve())):  # a resolved recipe has the second
            pins.known[spelling], pins.used[spelling] = str(path), path
    return path


def split_run(text: str) -> tuple[str, dict[str, Any]]:
    """As `split_call`, for a name that may be a folder's, or `hf:FOLDER`. Brackets in that belong to it."""
    text = text.strip()
    for end in [len(text), *reversed([found.start() for found in re.finditer(r"\(", text)])]:
        name, call = text[:end], text[end:]
        if re.fullmatch(r"(\(\s*(\w+\s*=.*)?\))?", call, re.DOTALL) and _names_folder(name):
            return name, split_call(f"run{call}")[1]
    return split_call(text)


def _known() -> Mapping[str, str]:
    pins = _PINS.get()
    return pins.known if pins else {}


def _names_folder(name: str) -> bool:
    spellings = (name, name.removeprefix("hf:"), re.sub(r"@\w+$", "", name))
    return any(x in _known() or (x and os.path.isdir(absolute(x))) for x in spellings)  # noqa: PTH112


def source_files(settings: Any) -> dict[str, Path]:
    """The user's files, shards and modules that these settings name."""
    found = {}
    for text in texts_in(settings):
        name = file_in(text) or (text if Path(text).is_absolute() else None)
        module, _, member = text.partition("(")[0].partition(":")
        if name and files_named(absolute(name)):
            found[name] = absolute(name)
        elif member.isidentifier() and (source := source_of(module)):
            found[module] = source
    return {name: path for name, path in found.items() if not is_installed(path)}


class Inputs:
    """The folder `inputs/`, where each copy has its hash in its name.

    Each original is read once, as it may change or go while the work goes on.
    """

    def __init__(self, owner: Path) -> None:
        self.folder = owner / INPUTS
        self._copies: dict[Path, Hashed] = {}  # by original, and relative to the folder, which a commit moves
        self._sources: dict[str, Hashed] = {}

    def links(self, folder: Path, policies: Mapping[str, Path], settings: Any = ()) -> Links:
        """Copy these policies. The links lead from `folder` to the copies, and to the files that `settings` name."""
        inputs = [Link.to(name, self._copy(path), folder) for name, path in policies.items()]
        for name, path in source_files(settings).items():
            if name not in self._sources and name not in _known() and not path.is_relative_to(self.folder):
                nearer = min(path, path.resolve(), key=lambda x: os.path.relpath(x, folder).count(".."))
                self._sources[name] = Hashed(nearer, source_hash(path))  # a symlink into the project may not last
        return Links(inputs=inputs, sources=[Link.to(name, file, folder) for name, file in self._sources.items()])

    def seal(self, folder: Path, files: list[Path], settings: Any = ()) -> None:
        """List the files that were written into a checkpoint or an export, and copy their dependencies."""
        known = {name: absolute(name) for name in names_in(folder) if absolute(name) in self._copies}
        write_contents(folder, files, self.links(folder, stands_on(folder) | known, settings))

    def seal_unlisted(self, checkpoint: Path) -> None:
        """Seal a checkpoint of release 0.1.0, if it has dependencies."""
        if not (checkpoint / CONTENTS).exists() and stands_on(checkpoint):
            files = [file for file in written_files(checkpoint) if file.name != CONTENTS]
            self.seal(checkpoint, [file.relative_to(checkpoint) for file in files])

    def own_files(self) -> list[Path]:
        return [file for listing in self.folder.glob(f"*/{CONTENTS}") for file in written_files(listing.parent)]

    def _copy(self, original: Path) -> Hashed:
        if original not in self._copies:
            sha256 = digest(original)
            folder = self.folder / _name_of_copy(original, sha256)
            path = folder / original.name if original.is_file() else folder
            dependencies = {name: self._copy(other) for name, other in stands_on(original).items()}
            if not has_digest(path, sha256):
                self._write(original, folder, dependencies)
            if not has_digest(path, sha256):
                raise SparringError(f"{original} changed while it was read. Try again.")
            self._copies[original] = self._copies[original.resolve()] = Hashed(path.relative_to(self.folder), sha256)
        copy = self._copies[original]
        return Hashed(self.folder / copy.path, copy.sha256)

    def _write(self, original: Path, copy: Path, dependencies: Mapping[str, Hashed]) -> None:
        home, contents = contents_of(original)
        found = [(link, link.source_in(home)) for link in contents.sources]
        links = Links(
            inputs=[Link.to(name, other, copy) for name, other in dependencies.items()],
            sources=[Link.to(link.name, Hashed(path, link.sha256), copy) for link, path in found if path],
        )
        scratch = copy.with_name(f".{copy.name}{PARTIAL}")
        with writing(copy):
            remove(scratch)
            for name, file in policy_files(original).items():
                _link_or_copy(file.resolve(), scratch / name)
            write_contents(scratch, files_in(scratch), links)
            if copy.exists():
                move_files(scratch, copy)
                remove(scratch)
            else:
                scratch.rename(copy)


def keep_first_release(files: list[Path], folder: Path, stage: Path) -> None:
    """Hand these files of release 0.1.0 on to the work that replaces them, as other work may name them by path."""
    with writing(stage):
        for file in filter(Path.exists, files):
            _link_or_copy(file.resolve(), stage / FIRST_RELEASE / file.relative_to(folder))
    logging.getLogger("sparring").warning(
        "The old weights are kept in %s. Delete it unless a run or an export of that release stands on them.",
        folder / FIRST_RELEASE,
    )


def _name_of_copy(original: Path, sha256: str) -> str:
    """As in `first-run-000050-HASH`. A copy of a copy has the same name."""
    suffix = f"-{sha256[:12]}"
    name = f"{original.parent.parent.name}-{original.name}" if original.parent.name == "checkpoints" else original.name
    return re.sub(r"[^\w.-]+", "-", name.removesuffix(suffix), flags=re.ASCII).strip(".-")[:60] + suffix


def _link_or_copy(file: Path, copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    if file.stat().st_size >= LARGE:
        with suppress(OSError):  # it may be on another disk
            copy.hardlink_to(file)
            return
    shutil.copyfile(file, copy)
    with copy.open("rb+") as handle:
        os.fsync(handle.fileno())
