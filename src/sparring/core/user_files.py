"""A user's own files: their hashes, and those that their code is made of, as far as reading it can tell."""

import ast
import hashlib
import os
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

_INSTALLED = tuple(f"{folder}{os.sep}" for folder in (sysconfig.get_path("stdlib"), Path(__file__).parents[1]))
_hashes: dict[tuple[int, ...], str] = {}


def is_installed(path: str | Path) -> bool:
    """Whether it is a library's file, and not the user's."""
    return str(path).startswith(_INSTALLED) or not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


def file_hash(path: Path) -> str:
    """The SHA-256 of a file. It is read again only if it may have changed."""
    status = path.stat()
    if status.st_size < 2**20:  # it could be rewritten within one step of the clock
        return hashlib.sha256(path.read_bytes()).hexdigest()
    if (version := (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)) not in _hashes:
        with path.open("rb") as file:
            _hashes[version] = hashlib.file_digest(file, "sha256").hexdigest()
    return _hashes[version]


def code_hash(path: Path) -> str:
    """The SHA-256 of a Python file and of the user's files that it imports. Comments and layout do not count."""
    digest = hashlib.sha256()
    for file in code_files(path):
        code, _ = _parsed(file.read_bytes())
        digest.update(code + b"\0")
    return digest.hexdigest()


def code_files(path: Path) -> list[Path]:
    """A Python file, and then the user's files that it imports, directly or not."""
    files = [path.absolute()]
    for file in files:
        _, imports = _parsed(file.read_bytes())
        roots = [outermost(files[0]).parent, outermost(file).parent]
        found = (other for level, module in imports for other in _module_files(file, level, module, roots))
        files += [other for other in dict.fromkeys(found) if other not in files]
    return files


@lru_cache(1024)
def _parsed(source: bytes) -> tuple[bytes, list[tuple[int, str]]]:
    """The code without its layout, and its imports."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return source, []
    imports = [found for node in ast.walk(tree) for found in _imports(node)]
    return ast.unparse(tree).encode(errors="backslashreplace"), imports


def _imports(node: ast.AST) -> list[tuple[int, str]]:
    """What a statement may import, each with its number of leading dots."""
    if isinstance(node, ast.ImportFrom):
        return [(node.level, f"{node.module or ''}.{alias.name}".strip(".")) for alias in node.names]
    return [(0, alias.name) for alias in node.names] if isinstance(node, ast.Import) else []


def _module_files(importer: Path, level: int, module: str, roots: list[Path]) -> Iterator[Path]:
    """Importing `a.b` runs the package `a` too."""
    for folder in importer.parents[level - 1 : level] if level else dict.fromkeys(roots):
        files = [folder / "__init__.py"] if level else []
        for part in module.split("."):
            files += [folder / f"{part}.py", folder / part / "__init__.py"]
            folder /= part
        yield from (file for file in files if file.is_file() and not (level == 0 and is_installed(file)))


def source_of(name: str) -> Path | None:
    """The Python file that a path or a module's name stands for, if there is one."""
    if name.endswith(".py"):
        return Path(name) if Path(name).is_file() else None
    try:
        origin = getattr(find_spec(name), "origin", None) if name.replace(".", "_").isidentifier() else None
    except (ImportError, ValueError):
        return None
    return Path(origin) if origin and origin.endswith(".py") else None


def modules_of(node: ast.AST) -> set[str]:
    """The top-level modules that a statement imports. A relative import gives "."."""
    return {"." if level else module.partition(".")[0] for level, module in _imports(node)}


def outermost(path: Path) -> Path:
    """The top package that a file is part of, or else the file."""
    while (path.parent / "__init__.py").is_file() and path.parent != path:
        path = path.parent
    return path


def imported_by(path: Path, nodes: list[ast.AST]) -> list[Path]:
    """The files of its own package, and of the modules and packages beside it that these nodes import.

    It is coarser than `code_files`, but arenas have stored hashes of just these files, as runs have of those.
    """
    top = outermost(path)
    installed = is_installed(top)  # its neighbours are then every library
    names = sorted({name for node in nodes for name in modules_of(node)} - {"."})
    places = [top, *(top.parent / f"{name}{end}" for name in ([] if installed else names) for end in ("", ".py"))]
    return [
        file
        for place in places
        for file in (sorted(place.rglob("*.py")) if place.is_dir() else [place])
        if file.is_file()
    ]
