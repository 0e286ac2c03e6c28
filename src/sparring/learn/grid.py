"""A sweep's grid: the configuration of each variant, checked before the first one is trained."""

import gc
import inspect
import json
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError, create_model

from sparring.core import registry
from sparring.core.errors import SparringError, unknown
from sparring.games import load_game
from sparring.games.base import npcs_of
from sparring.learn.algorithms.base import build_learner
from sparring.learn.build import build_trainer, with_group_size
from sparring.learn.config import Config, configure
from sparring.policies.api.address import refuse_keys
from sparring.policies.loading import expand
from sparring.runs.comparison import Cell, Grid

# A policy is not among these: every run needs a fresh one, and an object would come with its weights.
_REBUILT = ("game", "learner", "estimator", "loss")
_FOLDER_LENGTH = 60


def make_grid(recipe: Mapping[str, Any], settings: Mapping[str, Any], vary: Mapping[str, Iterable[Any]]) -> Grid:
    """Every combination of the varied values. The last key changes fastest."""
    if not vary:
        raise SparringError("Say what to compare, as in --vary learner.estimator=grpo,mars.")
    if both := vary.keys() & settings.keys():
        raise SparringError(f"{min(both)} is both set and varied. Keep one.")
    stored = {"recipe": _storable("", recipe), "settings": _storable("", settings)}
    refuse_keys(stored)
    choices = {key: _choices(key, values) for key, values in vary.items()}
    leaves = [key.rpartition(".")[2] for key in vary]
    titles = leaves if len(set(leaves)) == len(leaves) else list(vary)
    cells = []
    for number, values in enumerate(product(*choices.values()), 1):
        name = ", ".join(f"{title}={_spell(value)}" for title, value in zip(titles, values, strict=True))
        folder = re.sub(r"[^a-z0-9_.]+", "-", f"{number}-{name.lower()}")[:_FOLDER_LENGTH].rstrip("-.")
        cells.append(Cell(name=name, folder=folder, settings=dict(zip(vary, values, strict=True))))
    return Grid(**stored, variants=cells)


def settings_of(grid: Grid, cell: Cell) -> dict[str, Any]:
    """A variant's settings. Shorter keys come first, or `learner.estimator` would wipe out its own `.gamma`."""
    return dict(sorted((grid.settings | cell.settings).items(), key=lambda item: item[0].count(".")))


def config_of(grid: Grid, cell: Cell) -> Config:
    return configure(grid.recipe, settings_of(grid, cell), f"The variant {cell.name}")


@contextmanager
def blamed(name: str) -> Iterator[None]:
    """Say which variant an error came from."""
    try:
        yield
    except SparringError as error:
        # The loop wraps an error in advice on resuming the one run, which would mislead here.
        cause = error.__cause__ if isinstance(error.__cause__, SparringError) else error
        raise SparringError(f"The variant {name}: {cause}") from error


def _choices(key: str, values: Iterable[Any]) -> list[Any]:
    if key == "seed":
        raise SparringError("Every variant gets the same seeds. Give their number with --seeds, the first with --seed.")
    if key == "max_cost":
        raise SparringError("max_cost is for all runs of a comparison together, so it cannot be varied.")
    listed = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
    choices = [_storable(key, value) for value in values] if listed else []
    if not choices:
        raise SparringError(f"To vary {key}, give a list of values; got {values!r}.")
    refuse_keys(choices)
    for index, value in enumerate(choices):
        if _spell(value) in map(_spell, choices[:index]):
            raise SparringError(f"{key} is given the value {_spell(value)} twice. Keep one.")
    return choices


def _storable(key: str, value: Any) -> Any:
    """The value as JSON data. A first start trains from this too, so it does just what a resume would."""
    if isinstance(value, Mapping):
        return {name: _storable(name, inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(key, inner) for inner in value]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Path):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    _, _, kind = key.rpartition(".")
    if kind in _REBUILT:
        return _storable(key, registry.describe(kind, registry.build(kind, value), value))
    raise SparringError(f"A comparison cannot store {key} = {value!r} for a later resume. Give a name or a table.")


def _spell(value: Any) -> str:
    """A value as text, much as it is typed after --vary."""
    if isinstance(value, dict):
        inner = ",".join(f"{key}={_spell(x)}" for key, x in value.items() if key != "kind")
        if "kind" not in value:
            return f"{{{inner}}}"
        return _spell(value["kind"]) + (f"({inner})" if inner else "")
    if isinstance(value, list):
        return f"[{','.join(map(_spell, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def check_variants(grid: Grid, metric: str) -> None:
    """Find bad settings in any variant. Variants that share a model share one test build of it."""
    builds: dict[Hashable, Cell] = {}
    for cell in grid.variants:
        config = config_of(grid, cell)
        with blamed(cell.name):
            builds.setdefault(_check(config, metric), cell)
    for cell in builds.values():
        with blamed(cell.name):
            build_trainer(config_of(grid, cell))
        gc.collect()


def _check(config: Config, metric: str) -> Hashable:
    """Build all that is cheap to build. Returns what tells this variant's model from another's."""
    if metric == "score" and not config.evaluate.every:
        raise SparringError("evaluate.every is 0, so there is no score to compare. Raise it, or choose a --metric.")
    games = [load_game(game) for game in [*(config.game or ()), *config.evaluate.held_out]]
    learner = build_learner(config.learner)
    with_group_size(config, [] if config.roles else [learner])  # with roles, the build tells which learners are used
    opponents = config.evaluate.opponents
    for names in [opponents] if isinstance(opponents, list) else opponents.values():
        for opponent in set(names) - {"self"}:
            _check_policy(opponent)
    named = [
        role.policy for role in config.roles.values() if isinstance(role.policy, str) or "kind" in (role.policy or ())
    ]
    specs = [config.policy, *named, *(config.pool.fixed if config.pool else ())]
    specs += [config.warm_start.teacher] if config.warm_start else []
    specs += [spec for game in games for spec in npcs_of(game).values() if isinstance(spec, str | Mapping)]
    models = [_check_policy(spec) for spec in specs if spec is not None]
    return *models, repr((config.roles, config.pool and config.pool.mode, config.rewards))


def _check_policy(spec: Any) -> Hashable:
    """Check a policy's settings without building it. Returns its class, its source and its scorer."""
    cls, settings = registry.parse("policy", expand(spec))
    name, parameters = registry.name_of("policy", cls), inspect.signature(cls).parameters
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in settings:
            if key not in parameters:
                raise unknown(f"{name} setting", key, parameters)
    fields: dict[str, Any] = {
        key: (field.annotation, field)
        for key, field in getattr(cls, "__pydantic_fields__", {}).items()
        if key in settings
    }
    try:
        create_model("Settings", __config__=registry.STRICT, **fields)(**{key: settings[key] for key in fields})
    except ValidationError as error:
        raise SparringError(f"Bad {name} setting: {registry.explain(error)}") from error
    return cls, str(settings.get(next(iter(parameters), ""), "")), str(settings.get("scorer"))
