"""The files that a worker needs. On a disk of its own, it keeps each at our path under one root folder."""

import ast
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w

from sparring.core.errors import SparringError
from sparring.core.io import read_json, read_text, read_toml
from sparring.core.specs import each_text
from sparring.core.user_files import imported_by, is_installed, source_of
from sparring.runs.contents import NAMING, RECORD, contents_of
from sparring.runs.folder import CONFIG
from sparring.runs.workspace import CONTENTS, absolute

ROOT = "<the worker's root>"  # stands for a worker's root folder in all that travels
_MANIFESTS = (CONFIG, RECORD, CONTENTS, *NAMING)  # which may name further files
_SEPARATORS = re.compile(r"""([()=,\[\]{}"'])""")
_NAME = re.compile(r"(\s*(?:[\w-]{2,}:)?)(.+?)((?::[\w.]+|@\w+)?\s*)")  # as in table:FILE, FILE:Class and RUN@best


class Luggage:
    """Gathers the files that some settings or some code need, and those that they name in turn.

    Attributes:
        files: With their new content, if they name a file by its absolute path.
        homes: The folders from which modules are imported.
    """

    def __init__(self) -> None:
        self.files: dict[Path, bytes | None] = {}
        self.homes: set[Path] = set()

    def settings(self, value: Any, beside: Path | None = None) -> Any:
        """Returns them with ROOT before each absolute path."""
        return each_text(value, lambda text: self._text(text, beside))

    def add(self, path: Path) -> None:
        if path.is_dir():
            for file in _needed_in(path):
                self.add(file)
            with suppress(SparringError):
                home, contents = contents_of(path)
                for needed in [home / CONTENTS, *map(Path, contents.copies(home).values())] if contents.files else []:
                    self.add(needed)
        elif path not in self.files:
            self.files[path] = None
            with suppress(SparringError, SyntaxError):  # whoever reads it will say what is wrong with it
                if path.suffix == ".py":
                    self._code(path)
                elif path.suffix == ".toml" or path.name in _MANIFESTS:
                    self._table(path)

    def _text(self, text: str, beside: Path | None) -> str:
        if (whole := self._name(text, beside)) != text or "\n" in text:
            return whole
        return "".join(self._name(part, beside) for part in _SEPARATORS.split(text))

    def _name(self, text: str, beside: Path | None) -> str:
        if not (parts := _NAME.fullmatch(text)):
            return text
        kind, name, member = parts.groups()
        for folder in filter(None, (beside, Path.cwd())):
            if _is_source(path := absolute(folder / os.path.expanduser(name))):  # noqa: PTH111
                self.add(path)
                return f"{kind}{ROOT}{path}{member}" if name.startswith(("/", "~")) else text
        if (module := text.partition(":")[0].strip()) != text.strip() and (source := source_of(module)):
            self.module(module, source)
        return text

    def module(self, name: str, source: Path) -> None:
        if not is_installed(source):
            self.add(absolute(source))
            self.homes.add(absolute(source).parents[name.count(".") + (source.stem == "__init__")])

    def _code(self, path: Path) -> None:
        """A data file is found only if the code spells out its name."""
        nodes = list(ast.walk(ast.parse(read_text(path))))
        for file in imported_by(path, nodes):
            self.add(file)
        texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
        for text in texts:
            if not text.startswith(("/", "~")):
                self._text(text, path.parent)

    def _table(self, path: Path) -> None:
        table = read_toml(path) if path.suffix == ".toml" else read_json(path)
        if (rooted := self.settings(table, path.parent)) != table:
            self.files[path] = _written(path, rooted).encode()


def _written(path: Path, table: Any) -> str:
    if path.suffix != ".toml":
        return json.dumps(table, indent=1, ensure_ascii=False) + "\n"
    first = read_text(path).partition("\n")[0]  # it may be the mark of a run
    return (f"{first}\n" if first.startswith("#") else "") + tomli_w.dumps(table)


def _is_source(path: Path) -> bool:
    """A file with a suffix, or the folder of a run, a checkpoint or a model."""
    with suppress(OSError, ValueError):  # a text may be too long for a path
        if path.is_dir():
            return any((path / name).is_file() for name in (*_MANIFESTS, "config.json"))
        return bool(path.suffix) and path.is_file()
    return False


def _needed_in(folder: Path) -> Iterator[Path]:
    """Nothing hidden, and none of a run's tables of steps."""
    for path in sorted(folder.iterdir()):
        if not path.name.startswith(".") and path.name != "steps":
            yield from _needed_in(path) if path.is_dir() else [path]
