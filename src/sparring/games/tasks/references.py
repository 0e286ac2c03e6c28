"""References: the names under which a run records a task's functions and rows, and by which a resume finds them."""

import json
import re
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.core.seeding import derive
from sparring.core.specs import MCP, anchored

_CODE = re.compile(r"(.+\.py|[\w.]+):\w+")
_MEMORY = "memory:"
_KEPT: dict[str, Any] = {}  # what no file holds, so that this process can resume a run on it


def is_code(spec: Any) -> bool:
    return isinstance(spec, str) and bool(_CODE.fullmatch(spec)) and not spec.startswith(MCP)


def is_function(spec: Any) -> bool:
    """Whether it is a function, or may name one."""
    return callable(spec) or is_code(spec) or (isinstance(spec, str) and spec.startswith(_MEMORY))


def recall(spec: Any) -> Any:
    """The object behind a name that `keep` gave. Anything else is returned as it is."""
    if not (isinstance(spec, str) and spec.startswith(_MEMORY)):
        return spec
    if spec not in _KEPT:
        raise SparringError(
            f"This task needs {spec.removeprefix(_MEMORY)}, which was made in Python and is in no file. Run the code "
            "that makes the Task again, then call sparring.train(resume=...) in that same process."
        )
    return _KEPT[spec]


def resolve(spec: Any) -> Any:
    """The object that `file.py:name` or `module:name` stands for. Anything else is returned as it is."""
    spec = recall(spec)
    return registry.load_object(spec) if is_code(spec) else spec


def keep(label: str, thing: Any) -> str:
    _KEPT[_MEMORY + label] = thing
    return _MEMORY + label


def refer(thing: Any) -> Any:
    """A setting as TOML can hold it: the same, but with a name for each function, class or other object."""
    if isinstance(thing, str | Path):
        return anchored(str(thing), Path.cwd())
    if isinstance(thing, int | float):
        return thing
    if isinstance(thing, Mapping) and thing.get("type") == "function":  # a tool's schema, whose nulls TOML would lose
        return json.dumps(thing, default=dict)
    if isinstance(thing, Mapping):
        return {key: refer(inner) for key, inner in thing.items() if inner is not None}
    if isinstance(thing, list | tuple):
        return [refer(inner) for inner in thing]
    with suppress(AttributeError, SparringError):
        name = registry.name_of("game", thing)
        if thing.__module__ != "__main__" and resolve(name) is thing:
            return name
    if getattr(thing, "__qualname__", "").isidentifier():  # by its name alone, so that it can be corrected
        return keep(thing.__qualname__, thing)
    return keep(f"{called(thing)}-{fingerprint(_traits(thing))}", thing)


def called(function: Callable[..., Any]) -> str:
    inner = function.func if isinstance(function, partial) else function
    return getattr(inner, "__name__", type(inner).__name__).strip("<>")


def fingerprint(content: Any) -> str:
    """The same in every process."""
    return f"{derive(json.dumps(content, default=_steady, skipkeys=True)):016x}"


def _steady(value: Any) -> Any:
    """Without what differs between processes: a set's order, and an object's address."""
    if isinstance(value, Mapping):
        return dict(value)
    return sorted(map(repr, value)) if isinstance(value, Set) else re.sub(r" at 0x\w+", "", repr(value))


def _traits(thing: Any) -> Any:
    """What tells one lambda, closure or object from another of the same name."""
    if isinstance(thing, partial):
        return [_traits(thing.func), _plain([*thing.args, *thing.keywords.values()])]
    held = list(getattr(getattr(thing, "__self__", thing), "__dict__", {}).values())
    code = getattr(thing, "__code__", None)
    if not code:
        return _plain(held)
    with suppress(ValueError):  # a cell may still be empty
        held += [cell.cell_contents for cell in thing.__closure__ or ()]
    return [code.co_code.hex(), code.co_names, _plain([*code.co_consts, *(thing.__defaults__ or ()), *held])]


def _plain(values: list[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, str | int | float)]
