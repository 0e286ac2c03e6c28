"""Names to classes, imported only when they are used.

Wherever a name is accepted, so is `name:argument`, `name(key=value)`, `package.module:Class`,
`file.py:Class`, a table or TOML file with a `kind`, a class, or a ready object. Other packages add
names through the entry-point groups `sparring.games`, `sparring.policies` and so on.

A class may name in `internal` the settings that only a checkpoint or a run gives it. They are not listed.
"""

import dataclasses
import inspect
import re
import runpy
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cache
from importlib import import_module, metadata, util
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import ConfigDict, ValidationError

from sparring.core.built_in import CLASSES, INTERNAL, PRESETS
from sparring.core.errors import SparringError, cause_of, extras_explained, unknown
from sparring.core.io import read_toml
from sparring.core.seeding import derive
from sparring.core.specs import anchored, assign, split_call
from sparring.core.user_code import is_ours, user_code

STRICT = ConfigDict(extra="forbid", allow_inf_nan=False)  # for every class whose fields are its settings

_PLURALS = {kind: f"{kind}s" for kind in [*CLASSES, "recipe"]} | {"policy": "policies", "loss": "losses"}
_LISTED = [kind for kind in _PLURALS if kind != "sampler"]  # a sampler is one setting of the policy `hf`
FILE_MODULE = "sparring_user_"
_REQUIRED = inspect.Parameter.empty


@cache
def names(kind: str) -> dict[str, str]:
    """Every name of a kind, with the `module:Class` or the preset that it stands for."""
    added = metadata.entry_points(group=f"sparring.{_PLURALS[kind]}")
    ours = CLASSES[kind] | {name: preset.spec for name, preset in PRESETS.get(kind, {}).items()}
    return ours | {point.name: point.value for point in added if point.name not in ours}


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted((Path(__file__).parents[1] / "recipes").glob("*.toml"))}


def build(kind: str, spec: Any, **offered: Any) -> Any:
    """The object that `spec` names. Each `offered` value is passed only to a class that asks for it."""
    if not isinstance(spec, str | Path | Mapping | type):
        return spec
    cls, settings = parse(kind, spec)
    if kind == "estimator" and inspect.isfunction(cls) and not settings:
        return cls
    defaults, label = _defaults(cls), name_of(kind, cls)
    settings = {key: value for key, value in offered.items() if key in defaults} | settings
    if all(p.kind != p.VAR_KEYWORD for p in inspect.signature(cls).parameters.values()):
        for key in settings.keys() - defaults.keys():
            raise unknown(f"{label} setting", key, defaults.keys() - offered.keys())
    for key, default in defaults.items():
        if default is _REQUIRED and key not in settings:
            raise SparringError(f"The {kind} {label} needs its {key}, as in {label}({key}=...).")
    try:
        with extras_explained(), nullcontext() if is_ours(cls) else user_code(f"The {kind}"):
            return cls(**settings)
    except ValidationError as error:
        raise SparringError(f"Bad {label} setting: {explain(error)}") from error


def parse(kind: str, spec: Any) -> tuple[Any, dict[str, Any]]:
    """The class that `spec` names, and the settings that it gives."""
    if isinstance(spec, type):
        return spec, {}
    if isinstance(spec, Mapping):
        if "kind" not in spec:
            raise SparringError(f"The {kind} is given as a table, so it needs a `kind`: {', '.join(names(kind))}.")
        cls, settings = parse(kind, spec["kind"])
        return cls, settings | {key: value for key, value in spec.items() if key != "kind"}
    head, settings = split_call(str(spec))
    name, _, argument = head.partition(":")
    if name in names(kind):
        return _look_up(kind, name, argument, settings, str(spec))
    if head.lower().endswith(".toml"):
        path = Path(head).expanduser()
        table = anchored(read_toml(path), path.parent)
        implied = {"kind": "task", "name": path.stem} if kind == "game" and table.get("kind", "task") == "task" else {}
        return parse(kind, implied | table | settings)
    if argument and ("." in head.rpartition(":")[0] or name in sys.modules or util.find_spec(name or "_")):
        return load_object(head), settings
    if head.lower().endswith(".py"):
        raise SparringError(f"Say which {kind} in that file is meant, as in {head}:NAME.")
    if call := re.fullmatch(r"(.+?)\((.+)\)", head):
        raise SparringError(f"Settings go by name, as in {call[1]}(key={call[2]}).")
    raise unknown(kind, name, names(kind))


def changed(kind: str, spec: Any, settings: Mapping[str, Any] | None) -> Any:
    """`spec` with these settings laid over its own. A dotted key reaches into a nested one."""
    if not settings:
        return spec
    if not isinstance(spec, str | Path | Mapping | type):
        raise SparringError(f"Settings need a method's name or class. This {kind} is already made.")
    cls, given = parse(kind, spec)
    for key, value in settings.items():
        given = assign(given, key, value)
    return {"kind": cls, **given}


def describe(kind: str, built: Any, spec: Any = None) -> dict[str, Any]:
    """A table from which `build` makes `built` again, with every default written out.

    An object with an `as_table()` gives its settings itself.
    """
    if inspect.isfunction(built):
        return {"kind": name_of(kind, built)}
    if hasattr(built, "as_table"):
        return {"kind": name_of(kind, type(built)), **built.as_table()}
    given = parse(kind, spec)[1] if isinstance(spec, str | Path | Mapping | type) else None
    table = {"kind": name_of(kind, type(built)), **(given or {})}
    for key in _defaults(type(built)):
        value = getattr(built, key, _REQUIRED)
        if isinstance(value, str | int | float | list | tuple | dict):
            table[key] = value
        elif key in CLASSES and hasattr(built, key):
            table[key] = describe(key, value, table.get(key))
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            table[key] = _plain(value)
        elif value is not None and given is None:
            raise SparringError(
                f"Cannot record the {kind} {table['kind']} for a later resume: keep its argument {key!r} as "
                "an attribute of that name, holding text, a number, a list or a dict."
            )
    for key in getattr(built, "recorded_if_set", ()):  # so that a new setting changes no stored table or fingerprint
        if table.get(key) == _defaults(type(built))[key]:
            del table[key]
    return {key: value for key, value in table.items() if value is not None}


def entries(kind: str | None = None) -> dict[str, list[dict[str, Any]]]:
    """The catalogue: for each kind, in the plural, entries with a `name`, a `summary` and `parameters`.

    A parameter's value is its default: None if it is unset, and "required" if it must be given.

    Args:
        kind: Only this one: games, policies, estimators, losses, learners, scorers, ratings, schedules or recipes.
    """
    kinds = [listed for listed in _LISTED if kind in (None, listed, _PLURALS[listed])]
    if not kinds:
        raise unknown("kind", str(kind), [_PLURALS[listed] for listed in _LISTED])
    return {_PLURALS[kind]: [_entry(kind, name) for name in public_names(kind)] for kind in kinds}


def explain(error: ValidationError) -> str:
    """Pydantic's first complaint as one sentence."""
    problem = error.errors()[0]
    place = ".".join(str(part) for part in problem["loc"] if isinstance(part, int) or part.isidentifier())
    message = problem["msg"].removeprefix("Value error, ")
    if not place:
        return f"{message}."
    got = "" if problem["type"] == "missing" else f" (got {problem['input']!r})"
    return f"{place}: {message[0].lower()}{message[1:]}{got}."


def _look_up(kind: str, name: str, argument: str, settings: dict[str, Any], spec: str) -> tuple[Any, dict[str, Any]]:
    if name in PRESETS.get(kind, {}):
        if argument:
            raise SparringError(f"The {kind} {name} takes settings only by name, as in {name}(key={argument}).")
        cls, preset = parse(kind, names(kind)[name])
        return cls, preset | settings
    cls = load_object(names(kind)[name])
    if argument and getattr(cls, "verbatim", False):  # the brackets are part of the argument
        argument, settings = spec.strip().partition(":")[2], {}
    if argument and not _defaults(cls):
        raise SparringError(f"The {kind} {name} takes no argument, but got {argument!r}.")
    return cls, ({next(iter(_defaults(cls))): argument} if argument else {}) | settings


def public_names(kind: str) -> list[str]:
    return [name for name in (recipes() if kind == "recipe" else names(kind)) if (kind, name) not in INTERNAL]


def _entry(kind: str, name: str) -> dict[str, Any]:
    if kind == "recipe":
        return {"name": name, "summary": recipes()[name].read_text("utf-8").splitlines()[0][2:], "parameters": {}}
    try:
        cls, preset = parse(kind, name)
    except SparringError as error:
        return {"name": name, "summary": str(error), "parameters": {}}
    handed_over = {"game": (), "scorer": ("game", "base")}.get(kind, ("game",))
    hidden, defaults = {*handed_over, *getattr(cls, "internal", ())}, _defaults(cls) | _made_defaults(cls) | preset
    parameters = {key: _plain(default) for key, default in defaults.items() if key not in hidden}
    summary = PRESETS[kind][name].summary if preset else (inspect.getdoc(cls) or "").partition("\n")[0]
    return {"name": name, "summary": summary, "parameters": parameters}


def _made_defaults(cls: type) -> dict[str, Any]:
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return {field.name: field.default_factory() for field in fields if field.init and callable(field.default_factory)}


def _plain(value: Any) -> Any:
    """A default as a recipe would give it."""
    if value is _REQUIRED:
        return "required"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {key: inner for key, inner in dataclasses.asdict(value).items() if inner is not None}
    return list(value) if isinstance(value, tuple) else value


def _defaults(cls: type) -> dict[str, Any]:
    parameters = [*inspect.signature(cls).parameters.values()]
    if hasattr(cls, "__signature__"):  # pydantic's, which a user's subclass inherits though it takes other arguments
        owner = next(base for base in cls.__mro__ if {"__signature__", "__init__"} & vars(base).keys())
        if "__signature__" not in vars(owner):
            parameters = [*inspect.signature(vars(owner)["__init__"]).parameters.values()][1:]
    return {p.name: p.default for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}


def name_of(kind: str, cls: Any) -> str:
    from_file = cls.__module__.startswith(FILE_MODULE)
    target = f"{sys.modules[cls.__module__].__file__ if from_file else cls.__module__}:{cls.__qualname__}"
    return next((name for name, other in names(kind).items() if other == target), target)


def load_object(target: str) -> Any:
    """What `file.py:name` or `package.module:name` stands for."""
    source, _, name = target.rpartition(":")
    try:
        with extras_explained():
            module = _run_file(Path(source)) if source.lower().endswith(".py") else _import(source)
    except (ImportError, SyntaxError) as error:
        raise SparringError(f"Cannot import {source}: {error}.") from error
    except SparringError:
        raise
    except Exception as error:
        raise SparringError(f"Cannot import {source}: {cause_of(error)}.") from error
    if not hasattr(module, name) and source == "__main__":
        raise SparringError(f"{name} was defined in a notebook or a script. Go on from there, once it is defined.")
    if not hasattr(module, name) and (call := re.fullmatch(r"(\w+)\((.+)\)", name)):
        raise SparringError(f"Settings go by name, as in {source}:{call[1]}(key={call[2]}).")
    if not hasattr(module, name):
        raise unknown(f"name in {source},", name, [key for key in vars(module) if not key.startswith("_")])
    return getattr(module, name)


def _import(name: str) -> ModuleType:
    with user_code(f"Importing {name}"):
        return import_module(name)


def _run_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    if not path.is_file():
        raise SparringError(f"There is no file {path}.")
    return run_as(f"{FILE_MODULE}{derive(str(path), path.stat().st_mtime_ns)}", path)  # an edited file is run afresh


def run_as(name: str, path: Path) -> ModuleType:
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # for its neighbours; at the end, so that they hide no library
        module = ModuleType(name)
        with user_code(f"Importing {path.name}"):
            vars(module).update(runpy.run_path(str(path), run_name=name))
        sys.modules[name] = module
    return sys.modules[name]
