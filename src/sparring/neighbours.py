"""The Python files that a user's own code is made of, as far as reading it can tell."""

import ast
import sys
from importlib.util import find_spec
from pathlib import Path


def source_of(name: str) -> Path | None:
    if name.endswith(".py"):
        return Path(name) if Path(name).is_file() else None
    try:
        origin = getattr(find_spec(name), "origin", None) if name.replace(".", "_").isidentifier() else None
    except (ImportError, ValueError):
        return None
    return Path(origin) if origin and origin.endswith(".py") else None


def modules_of(node: ast.AST) -> set[str]:
    if isinstance(node, ast.ImportFrom):
        return {"." if node.level else (node.module or "").partition(".")[0]}
    return {x.name.partition(".")[0] for x in node.names} if isinstance(node, ast.Import) else set()


def outermost(path: Path) -> Path:
    """The top package that a file is part of, or else the file."""
    while (path.parent / "__init__.py").is_file() and path.parent != path:
        path = path.parent
    return path


def imported_by(path: Path, nodes: list[ast.AST]) -> list[Path]:
    """The files of its own package, and of the modules and packages beside it that these nodes import."""
    top = outermost(path)
    installed = str(top).startswith((sys.prefix, sys.base_prefix))  # its neighbours are then every library
    names = sorted({name for node in nodes for name in modules_of(node)} - {"."})
    places = [top, *(top.parent / f"{name}{end}" for name in ([] if installed else names) for end in ("", ".py"))]
    return [
        file
        for place in places
        for file in (sorted(place.rglob("*.py")) if place.is_dir() else [place])
        if file.is_file()
    ]
