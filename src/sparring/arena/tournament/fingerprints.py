"""Tells whether a policy or a game is still the one that it was. In doubt, it is not."""

import ast
import dataclasses
import dis
import hashlib
import inspect
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from sparring.core.io import read_json, read_text
from sparring.core.specs import anchored
from sparring.core.user_files import file_hash, imported_by, is_installed, modules_of, source_of
from sparring.runs.contents import ADAPTER, CONTENTS, located

# The Python source that a policy or a game depends on, as far as reading it can tell.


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


_DEEPEST = 24


def pinned(table: Any, left_alone: Collection[str] = ()) -> Any:
    """With the files and folders that it names made absolute."""
    if isinstance(table, Mapping):
        return {key: value if key in left_alone else pinned(value) for key, value in table.items()}
    if isinstance(table, list | tuple):
        return [pinned(value) for value in table]
    looks_like_a_path = isinstance(table, str) and (os.sep in table or "." in table.strip(".")) and table.strip(os.sep)
    if looks_like_a_path and os.path.exists(path := os.path.expanduser(table)):  # noqa: PTH110, PTH111
        return str(Path(path).resolve())
    return anchored(table, Path.cwd())


def of_table(table: Mapping[str, Any], incidental: Collection[str] = (), *, copies: bool = True) -> str:
    """Files count by what they hold, so one that was moved is the same.

    An adapter's base is read from the adapter's own copy, or without `copies` from the original.
    """
    return _digest(_settings({key: value for key, value in table.items() if key not in incidental}, copies))


def of_object(thing: Any) -> str:
    """By its code, the values that this refers to, and its attributes or weights."""
    return _digest(_parts(thing, {}, 0))


def names_in(thing: Any) -> tuple[set[str], set[str]]:
    """The texts and paths that it holds or that its code has, and the modules that its functions import."""
    seen: dict[int, Any] = {}
    _digest(_parts(thing, seen, 0))
    lists = [
        x.values() if isinstance(x, Mapping) else x for x in seen.values() if isinstance(x, Mapping | list | tuple)
    ]
    texts = {str(x) for values in lists for x in values if isinstance(x, str | Path)}
    steps = [step for x in seen.values() if isinstance(x, CodeType) for step in dis.get_instructions(x)]
    return texts, {step.argval for step in steps if step.opname == "IMPORT_NAME"}


def _digest(parts: Iterator[str | bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update((part if isinstance(part, bytes) else part.encode(errors="replace")) + b"\0")
    return digest.hexdigest()


def _settings(value: Any, copies: bool) -> Iterator[str | bytes]:
    if isinstance(value, Mapping):
        for key in sorted(value):
            yield key
            yield from _settings(value[key], copies)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _settings(inner, copies)
    elif not isinstance(value, str):
        yield repr(value)
    elif os.path.isabs(value) and value.strip(os.sep) and os.path.exists(value):  # noqa: PTH110, PTH117
        yield from _contents(Path(value), copies)
    elif (source := source_of(value.rpartition(":")[0])) and value.rpartition(":")[2].isidentifier():
        yield value.rpartition(":")[2]
        yield from code_of(source, value.rpartition(":")[2], set())
    elif os.path.isabs(inner := value.partition(":")[2]) and "//" not in inner:  # noqa: PTH117
        yield value.partition(":")[0]
        yield from _settings(inner, copies)
    else:
        yield value


def _contents(path: Path, copies: bool) -> Iterator[str | bytes]:
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        hidden = any(part.startswith((".", "__")) for part in file.relative_to(path).parts)
        if file.is_file() and not hidden and file.name != CONTENTS:  # a run may add that list later
            yield from (str(file.relative_to(path)), bytes.fromhex(file_hash(file)))
    if (adapter := path / ADAPTER).is_file():
        base = read_json(adapter).get("base_model_name_or_path")
        yield from _settings(located(base, path) if base and copies else base, copies)


def _parts(thing: Any, seen: dict[int, Any], depth: int) -> Iterator[str | bytes]:
    if isinstance(thing, str | bytes | int | float | None):
        yield repr(thing)
    elif (id(thing) not in seen or isinstance(thing, tuple)) and depth <= _DEEPEST:
        seen[id(thing)] = thing  # kept, so that its id is not given out again
        own, members = _taken_apart(thing)
        yield own
        for member in members:
            yield from _parts(member, seen, depth + 1)


def _taken_apart(thing: Any) -> tuple[str | bytes, list[Any]]:
    """What stands for the thing itself, and what it is made of."""
    if isinstance(thing, ModuleType | CodeType) or inspect.isroutine(thing) or inspect.isclass(thing):
        return _code_taken_apart(thing)
    if hasattr(type(thing), "detach"):
        return thing.detach().float().cpu().numpy().tobytes(), []
    if hasattr(type(thing), "tobytes"):
        return thing.tobytes(), []
    if isinstance(thing, Mapping):
        return "", [part for key in sorted(thing, key=repr) for part in (key, thing[key])]
    if isinstance(thing, list | tuple | set | frozenset):
        return "", list(thing) if isinstance(thing, list | tuple) else sorted(thing, key=repr)
    if dataclasses.is_dataclass(thing) and type(thing).__module__.startswith("sparring.policies"):
        settings = [getattr(thing, x.name) for x in dataclasses.fields(thing) if x.name != "game"]
        return "", [type(thing), settings, getattr(thing, "weights", dict)()]  # without the caches that play fills
    if isinstance(thing, partial):
        return "", [thing.func, thing.args, thing.keywords]
    return ("", [type(thing), vars(thing)]) if hasattr(thing, "__dict__") else (repr(thing), [])


def _code_taken_apart(thing: Any) -> tuple[str | bytes, list[Any]]:
    """A library's code counts by its name."""
    if isinstance(thing, CodeType):
        return thing.co_code, [thing.co_consts, thing.co_names]
    if inspect.ismethod(thing):
        return "", [thing.__func__, thing.__self__]
    home = getattr(thing, "__module__", None) or ""
    if not _is_library(home):
        if inspect.isfunction(thing):
            return "", [thing.__code__, thing.__defaults__, thing.__kwdefaults__, _referred_to(thing)]
        if inspect.isclass(thing):
            return "", [{key: x for key, x in vars(thing).items() if callable(x) or key[:2] != "__"}, thing.__bases__]
    return f"{home}.{getattr(thing, '__name__', '')}", [getattr(thing, "__func__", None)]


def _referred_to(function: Any) -> dict[str, Any]:
    """The values from outside that it or any function within it names, also as attributes of a module."""
    codes, names = [function.__code__], set[str]()
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
        names.update(code.co_names)
    values = {x: function.__globals__[x] for x in names & function.__globals__.keys()}
    values |= inspect.getclosurevars(function).nonlocals
    modules = {name: vars(x) for name, x in values.items() if isinstance(x, ModuleType) and not _is_library(x.__name__)}
    return values | {f"{name}.{x}": own[x] for name, own in modules.items() for x in names & own.keys()}


def _is_library(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module != "__main__" and (module in sys.stdlib_module_names or is_installed(file))
