"""The user's files on a cluster without a shared disk: the driver uploads those that are named, and no others.

Ray's `working_dir` would upload a whole folder, and only at `ray.init`, before a command knows its games and models.
"""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import invalidate_caches
from pathlib import Path
from typing import Any

import ray

from sparring.core.errors import SparringError
from sparring.core.io import read_json, read_toml
from sparring.core.specs import texts_in
from sparring.core.user_files import code_files, is_installed, outermost, source_of
from sparring.policies.wrappers import DriverOnly
from sparring.runs.contents import NAMING, RECORD, contents_of
from sparring.runs.folder import CONFIG, EVALUATIONS
from sparring.runs.workspace import CONTENTS, absolute

_MANIFESTS = (CONFIG, RECORD, CONTENTS, *NAMING)
_SEPARATORS = re.compile(r"""[()=,\[\]{}"']""")
_NAME = re.compile(r"\s*(?:[\w-]{2,}:)?(.+?)(?::[\w.]+|@\w+)?\s*")  # as in table:FILE, FILE:Class and RUN@best


@dataclass
class Uploads:
    """The files that the driver has put in Ray's object store.

    Attributes:
        names: How settings spell absolute paths, which a worker has to relocate.
        import_paths: The folders that the user's modules are imported from.
    """

    files: dict[Path, ray.ObjectRef] = field(default_factory=dict)
    modified: dict[Path, int] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    import_paths: set[Path] = field(default_factory=set)

    def add_named(self, settings: Any, beside: Path | None = None) -> None:
        """Upload the files, models, runs and modules that these settings name."""
        for text in texts_in(settings):
            for name, path in paths_in(text, beside):
                if name.startswith(("/", "~")):
                    self.names.add(name)
                self.add(path)
            module, colon, _ = text.partition(":")
            if colon and (source := source_of(module.strip())) and not is_installed(source):
                self.add_module(module.strip(), source)

    def add_module(self, name: str, source: Path) -> None:
        self.add(source := absolute(source))
        depth = 0 if name.endswith(".py") else name.count(".") + (source.stem == "__init__")
        self.import_paths.add(source.parents[depth])

    def add_named_in(self, file: Path) -> None:
        if _names_files(file):
            with suppress(SparringError):  # whoever reads it will say what is wrong with it
                self.add_named(read_toml(file) if file.suffix == ".toml" else read_json(file), file.parent)

    def add(self, path: Path) -> None:
        """Upload a file, or the folder of a model or a run, with what it imports or stands on."""
        if path.is_dir():
            for inner in _needed_in(path):
                self.add(inner)
        elif path.is_file() and self.modified.get(path) != path.stat().st_mtime_ns:
            try:
                self.files[path], self.modified[path] = ray.put(path.read_bytes()), path.stat().st_mtime_ns
            except OSError as error:
                raise SparringError(f"Cannot send {path} to the workers: {error.strerror}.") from error
            self.add_named_in(path)
            if path.suffix == ".py":
                for module in [*code_files(path), *outermost(path).rglob("*.py")]:
                    self.add(module)

    def drop_deleted(self) -> None:
        """Such as the checkpoints that a run has pruned."""
        for path in [path for path in self.files if not path.exists()]:
            del self.files[path], self.modified[path]


class Mirror:
    """A worker's copy of the uploads, each at the driver's path under `root`. That is empty on a shared disk.

    Attributes:
        output: The folder that a task writes, where a file may well be missing.
    """

    def __init__(self) -> None:
        self.root = ""
        self.output: Path | None = None
        self._uploads = Uploads()

    def open(self, cwd: Path) -> None:
        """Work in a mirror of the driver's working directory, which starts from the job's `working_dir`, if any."""
        self.root = os.path.realpath(tempfile.mkdtemp(prefix="sparring-"))
        self.path(cwd).mkdir(parents=True, exist_ok=True)
        if "working_dir" in ray.get_runtime_context().runtime_env:
            shutil.copytree(".", self.path(cwd), dirs_exist_ok=True)
        os.chdir(self.path(cwd))
        sys.addaudithook(self._refuse_missing)

    def close(self) -> None:
        if self.root:
            shutil.rmtree(self.root, ignore_errors=True)

    def path(self, original: str | Path) -> Path:
        return Path(f"{self.root}{original}")

    def sync(self, uploads: Uploads) -> None:
        before, self._uploads = self._uploads, uploads
        for path in before.files.keys() - uploads.files.keys():
            self.path(path).unlink(missing_ok=True)
        for path, ref in uploads.files.items():
            if before.files.get(path) != ref or not self.path(path).exists():
                self.write(path, ray.get(ref))
        folders = (str(self.path(folder)) for folder in sorted(uploads.import_paths))
        sys.path += [folder for folder in folders if folder not in sys.path]
        invalidate_caches()

    def write(self, original: Path, content: bytes) -> None:
        if _names_files(original):
            content = self.relocated(content.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        self.path(original).parent.mkdir(parents=True, exist_ok=True)
        self.path(original).write_bytes(content)

    def relocated(self, text: str) -> str:
        """The text, with the absolute path of each upload leading into the mirror."""
        if names := "|".join(re.escape(name) for name in self._uploads.names if name in text):
            return re.sub(rf"(?<![\w./-])({names})(?![\w.-])", lambda name: str(self.path(absolute(name[0]))), text)
        return text

    def _refuse_missing(self, event: str, arguments: tuple[Any, ...]) -> None:
        """A game's FileNotFoundError would count against the agent, and so change the results without a word."""
        if event != "open":
            return
        name, mode, flags = arguments  # `os.open` has no mode, and its name may be relative to any folder
        if not (mode and isinstance(name, str | Path)) or flags & os.O_CREAT or "__pycache__" in str(name):
            return
        path = absolute(name)
        if path.is_relative_to(self.root) and not path.exists() and self.output not in path.parents:
            raise DriverOnly(
                f"they read {str(path).removeprefix(self.root)}, which the workers were not sent. To send it, name it "
                "in a setting, or in an attribute of your game or policy"
            )


MIRROR = Mirror()


def paths_in(text: str, beside: Path | None = None) -> Iterator[tuple[str, Path]]:
    """Each name in a setting that stands for a file with a suffix, a model or a run, with its path."""
    for part in [] if "\n" in text else {text, *_SEPARATORS.split(text)}:
        if named := _NAME.fullmatch(part):
            places = (absolute(folder / os.path.expanduser(named[1])) for folder in (beside, Path.cwd()) if folder)  # noqa: PTH111
            if path := next(filter(_is_input, places), None):
                yield named[1], path


def _names_files(file: Path) -> bool:
    return file.suffix == ".toml" or file.name in _MANIFESTS


def _is_input(path: Path) -> bool:
    with suppress(OSError, ValueError):  # a text may be too long for a path
        if path.is_dir():
            return any((path / name).is_file() for name in (*_MANIFESTS, "config.json"))
        return bool(path.suffix) and path.is_file()
    return False


def _needed_in(folder: Path) -> list[Path]:
    """What a model or a run holds and stands on, but nothing hidden and no table of steps."""
    tables = ("steps", EVALUATIONS)
    needed = [path for path in sorted(folder.iterdir()) if not path.name.startswith(".") and path.name not in tables]
    with suppress(SparringError):
        home, contents = contents_of(folder)
        if contents.files:
            needed += [home / CONTENTS, *map(Path, contents.copies(home).values())]
    return needed
