"""All that a program may call, each with the arguments that it takes."""

import inspect
from typing import get_args

from pydantic import BaseModel

import sparring
from docs import reference
from sparring.learn.config import Config


def takes(*, in_order=(), by_name=(), required=()):
    parts = {"in_order": list(in_order), "by_name": sorted(by_name), "required": sorted(required)}
    return {part: names for part, names in parts.items() if names}


def arguments_of(function):
    given = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    single = [p for p in given if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return takes(
        in_order=[p.name for p in given if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)],
        by_name=[p.name for p in single if p.kind != p.POSITIONAL_ONLY],
        required=[p.name for p in single if p.default is p.empty],
    )


def python_names():
    for name, thing in reference.public_names().items():
        if name in reference.ALIASES:
            yield name, {}
            continue
        if inspect.isfunction(thing):
            yield name, arguments_of(thing)
            continue
        yield name, takes(by_name=reference.fields(thing))
        for key, member in reference.members(thing).items():
            yield f"{name}.{key}", arguments_of(member) if callable(member) else {}
    for package in reference.packages():
        yield f"from {package.__name__} import", takes(by_name=getattr(package, "__all__", ()))


def commands():
    for name, command in reference.command_line().items():
        flags = [given for given in command.params if given.param_type_name == "option"]
        yield (
            f"command: {name}",
            takes(
                in_order=[given.name for given in command.params if given not in flags],
                by_name=[spelling for flag in flags for spelling in flag.opts + flag.secondary_opts],
                required=[given.name for given in command.params if given.required],
            ),
        )


def catalogue():
    for kind, entries in sparring.list().items():
        for entry in entries:
            required = [key for key, default in entry["parameters"].items() if default == "required"]
            yield f"{kind}: {entry['name']}", takes(by_name=entry["parameters"], required=required)


def recipe_keys(model=Config, name="recipe"):
    yield (
        name,
        takes(by_name=model.model_fields, required=[k for k, f in model.model_fields.items() if f.is_required()]),
    )
    for key, field in model.model_fields.items():
        for inner in (field.annotation, *get_args(field.annotation)):
            if inspect.isclass(inner) and issubclass(inner, BaseModel):
                yield from recipe_keys(inner, f"{name}.{key}")


def surface():
    return dict(sorted([*python_names(), *commands(), *catalogue(), *recipe_keys()]))


def breaks(released, current):
    """Each way in which a program that was written for `released` could fail on `current`."""
    for name, old in released.items():
        if (new := current.get(name)) is None:
            yield f"{name} is gone"
            continue
        if new.get("in_order", [])[: len(order := old.get("in_order", []))] != order:
            yield f"{name} no longer starts with {order}"
        yield from (f"{name} lost {key}" for key in old.get("by_name", []) if key not in new.get("by_name", []))
        yield from (f"{name} now needs {key}" for key in new.get("required", []) if key not in old.get("required", []))
