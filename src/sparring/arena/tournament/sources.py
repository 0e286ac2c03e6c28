"""The Python source that a policy or a game depends on, as far as reading it can tell."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

from sparring.files import read_text
from sparring.neighbours import imported_by, modules_of


def code_of(path: Path, name: str | None, seen: set[Path]) -> Iterator[str]:
    """A file without its comments, and without what `name` does not use, so a second player can be added to it.

    The files and packages beside it that it imports count whole, and so does the package that it is part of.
    """
    seen.add(path)
    try:
        body = ast.parse(read_text(path)).body
    except SyntaxError:
        yield read_text(path)
        return
    idle = {x: names for x in body if name and (names := _only_defines(x)) and name not in names}
    while True:
        nodes = [node for statement in body if statement not in idle for node in ast.walk(statement)]
        used = {node.id for node in nodes if isinstance(node, ast.Name)}
        if not any(names & used for names in idle.values()):
            break
        idle = {x: names for x, names in idle.items() if not names & used}
    yield from (ast.unparse(x) for x in body if x not in idle)
    for file in imported_by(path, nodes):
        if file not in seen:
            yield from code_of(file, None, seen)


def _only_defines(statement: ast.stmt) -> set[str]:
    """The names of a statement that does nothing else. A decorator or a base class could register what it is given."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        hooks = [ast.unparse(x) for x in [*statement.decorator_list, *getattr(statement, "bases", ())]]
        return set() if any("dataclass" not in hook for hook in hooks) else {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom) and modules_of(statement) <= {
        *sys.stdlib_module_names,
        "sparring",
        "numpy",
    }:
        return {(x.asname or x.name).partition(".")[0] for x in statement.names} - {"*"}
    return set()
