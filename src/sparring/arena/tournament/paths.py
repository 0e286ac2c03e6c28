"""The files of the user's that an arena's entries stand on, and where they are once the project has moved."""

import ast
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from sparring.arena.tournament import fingerprints
from sparring.arena.tournament.fingerprints import code_of
from sparring.core.specs import each_text, file_in, texts_in
from sparring.core.user_files import is_installed, modules_of, source_of
from sparring.runs.arena import Entry, Manifest
from sparring.runs.contents import source_hash
from sparring.runs.inputs import source_files
from sparring.runs.workspace import absolute


def further_files(table: Any, thing: Any = None) -> dict[str, str]:
    """The hashes of what a fingerprint does not see: files that the code names, and modules imported from elsewhere.

    The code is that of the `table`'s files, or of a Python object.
    """
    texts, modules = fingerprints.names_in(thing)
    folders, files = {Path.cwd()}, set[Path]()
    for text in texts_in(table):
        name, _, member = text.rpartition(":")
        if member.isidentifier() and (source := source_of(name)) and not is_installed(source):
            read = set[Path]()
            nodes = [node for code in code_of(source, member, read) for node in _nodes(code)]
            texts |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
            modules |= {module for node in nodes for module in modules_of(node)} - {path.stem for path in read}
            folders |= {path.parent for path in read}
            if any(map(_looks_up, nodes)):
                files.add(source)
    files |= {source for module in modules if (source := source_of(module)) and not is_installed(source)}
    named = (absolute(folder / text) for folder in folders for text in texts if len(text) < 256 and "." in text)
    files |= {path for path in named if path.suffix not in ("", ".py") and os.path.isfile(path)}  # noqa: PTH113
    return {str(path): source_hash(path) for path in sorted(files)}


def _nodes(code: str) -> Iterable[ast.AST]:
    try:
        return ast.walk(ast.parse(code))
    except SyntaxError:  # a file of the same package that is never imported
        return []


def _looks_up(node: ast.AST) -> bool:
    """Whether it reaches the module's functions without naming them."""
    if isinstance(node, ast.Attribute):
        return node.attr == "modules"
    return isinstance(node, ast.Name) and node.id in ("globals", "eval", "exec")


def changed_files(entry: Entry) -> list[str]:
    return [name for name, old in entry.files.items() if not Path(name).is_file() or source_hash(Path(name)) != old]


def forget_outputs(entries: Iterable[Entry]) -> None:
    """A file that changes during play is one that the code writes, such as its log."""
    for entry in entries:
        for name in changed_files(entry):
            del entry.files[name]


def inputs_of(entries: Collection[Entry]) -> Iterator[Path]:
    for entry in entries:
        yield from source_files(entry.table).values()
        yield from (Path(text) for text in [*entry.files, *texts_in(entry.table)] if Path(text).is_absolute())


def follow_move(manifest: Manifest, folder: Path) -> None:
    """Name each entry's files where they are now that the arena is in this folder."""

    def moved(text: str) -> str:
        old = file_in(text) or re.sub(r"^\w{2,}:", "", text)
        if not (old.startswith(os.sep) and old.strip(os.sep)) or old.startswith("//"):
            return text
        new = next((x for x in _places(Path(old), manifest.location, folder) if os.path.exists(x)), old)  # noqa: PTH110
        return text.replace(old, str(new), 1)

    if manifest.location != str(folder):
        for entry in [*manifest.games, *manifest.entrants]:
            entry.table = each_text(entry.table, moved)
            entry.files = {moved(name): digest for name, digest in entry.files.items()}
    manifest.location = str(folder)


def _places(path: Path, before: str | None, folder: Path) -> Iterator[Path]:
    """Where a file may be: moved along with the folder, left behind, or else under the same names further up."""
    if before:
        yield absolute(folder / os.path.relpath(path, before))
    yield path
    for start in range(1, len(path.parts)):
        yield from (parent.joinpath(*path.parts[start:]) for parent in folder.parents)
