"""Tells whether a policy or a game is still the one that it was. In doubt, it is not."""

import ast
import dataclasses
import hashlib
import inspect
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from sparring.files import read_json, read_text
from sparring.specs import anchored

_DEEPEST = 24
_OUR_FOLDER = str(Path(__file__).parents[2])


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


def of_table(table: Mapping[str, Any], incidental: Collection[str] = ()) -> str:
    """Files count by what they hold, so one that was moved is the same."""
    return _digest(_settings({key: value for key, value in table.items() if key not in incidental}))


def of_object(thing: Any) -> str:
    """By its code, the values that this refers to, and its attributes or weights."""
    return _digest(_parts(thing, {}, 0))


def _digest(parts: Iterator[str | bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update((part if isinstance(part, bytes) else part.encode(errors="replace")) + b"\0")
    return digest.hexdigest()


def _settings(value: Any) -> Iterator[str | bytes]:
    if isinstance(value, Mapping):
        for key in sorted(value):
            yield key
            yield from _settings(value[key])
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _settings(inner)
    elif not isinstance(value, str):
        yield repr(value)
    elif os.path.isabs(value) and value.strip(os.sep) and os.path.exists(value):  # noqa: PTH110, PTH117
        yield from _contents(Path(value))
    elif (source := _source_of(value.rpartition(":")[0])) and value.rpartition(":")[2].isidentifier():
        yield value.rpartition(":")[2]
        yield from _code(source, value.rpartition(":")[2], set())
    elif os.path.isabs(inner := value.partition(":")[2]) and "//" not in inner:  # noqa: PTH117
        yield value.partition(":")[0]
        yield from _settings(inner)
    else:
        yield value


def _contents(path: Path) -> Iterator[str | bytes]:
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.is_file() and not any(part.startswith((".", "__")) for part in file.relative_to(path).parts):
            with file.open("rb") as handle:
                yield from (str(file.relative_to(path)), hashlib.file_digest(handle, "sha256").digest())
    if (adapter := path / "adapter_config.json").is_file():
        yield from _settings(read_json(adapter).get("base_model_name_or_path"))


def _source_of(name: str) -> Path | None:
    if name.endswith(".py"):
        return Path(name) if Path(name).is_file() else None
    try:
        origin = getattr(find_spec(name), "origin", None) if name.replace(".", "_").isidentifier() else None
    except (ImportError, ValueError):
        return None
    return Path(origin) if origin and origin.endswith(".py") else None


def _code(path: Path, name: str | None, seen: set[Path]) -> Iterator[str]:
    """A file without its comments, and without the functions and classes that `name` does not use.

    So a second player can be added to the file. Files beside it that it imports count whole.
    """
    seen.add(path)
    try:
        body = ast.parse(read_text(path)).body
    except SyntaxError:
        yield read_text(path)
        return
    unused = {x for x in body if isinstance(x, ast.FunctionDef | ast.ClassDef) and name not in (None, x.name)}
    while True:
        nodes = [node for statement in body if statement not in unused for node in ast.walk(statement)]
        used = {node.id for node in nodes if isinstance(node, ast.Name)}
        if not (needed := {x for x in unused if x.name in used}):
            break
        unused -= needed
    yield from (ast.unparse(x) for x in body if x not in unused)
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    for module in [*modules, *(node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module)]:
        if (neighbour := path.parent / f"{module.replace('.', '/')}.py").is_file() and neighbour not in seen:
            yield from _code(neighbour, None, seen)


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
    file = getattr(sys.modules.get(home), "__file__", None) or ""
    if not (home == "builtins" or file.startswith((sys.prefix, sys.base_prefix, _OUR_FOLDER))) or home == "__main__":
        if inspect.isfunction(thing):
            outside = inspect.getclosurevars(thing)
            return "", [thing.__code__, thing.__defaults__, thing.__kwdefaults__, outside.nonlocals, outside.globals]
        if inspect.isclass(thing):
            return "", [{key: x for key, x in vars(thing).items() if callable(x) or key[:2] != "__"}, thing.__bases__]
    return f"{home}.{getattr(thing, '__name__', '')}", [getattr(thing, "__func__", None)]
