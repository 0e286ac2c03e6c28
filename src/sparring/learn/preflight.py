"""Finding bad settings in any variant before the first one is trained."""

import gc
import inspect
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError, create_model

from sparring import catalogue
from sparring.errors import SparringError, unknown
from sparring.games import load_game
from sparring.games.interface import cast_of
from sparring.learn.config import Config
from sparring.learn.grid import blamed, config_of
from sparring.learn.loop import Loop
from sparring.policies.loading import expand
from sparring.runs.comparison import Cell, Grid


def check_variants(grid: Grid, metric: str, replaced: Path) -> None:
    """Variants that share a model share one trial of it. `replaced` is a folder that is about to be deleted."""
    trials: dict[Hashable, Cell] = {}
    for cell in grid.variants:
        config = config_of(grid, cell)
        with blamed(cell.name):
            trials.setdefault(_check(config, metric, replaced), cell)
    for cell in trials.values():
        with blamed(cell.name):
            Loop(config_of(grid, cell))
        gc.collect()


def _check(config: Config, metric: str, replaced: Path) -> Hashable:
    """Build all that is cheap to build. Returns what tells this variant's model from another's."""
    if metric == "score" and not config.evaluate.every:
        raise SparringError("evaluate.every is 0, so there is no score to compare. Raise it, or choose a --metric.")
    games = [load_game(game) for game in [*(config.game or ()), *config.evaluate.held_out]]
    catalogue.build("learner", config.learner)
    opponents = config.evaluate.opponents
    for names in [opponents] if isinstance(opponents, list) else opponents.values():
        for opponent in set(names) - {"self"}:
            _check_policy(opponent, replaced)
    named = [
        role.policy for role in config.roles.values() if isinstance(role.policy, str) or "kind" in (role.policy or ())
    ]
    specs = [config.policy, *named, *(config.pool.fixed if config.pool else ())]
    specs += [config.warm_start.teacher] if config.warm_start else []
    specs += [spec for game in games for spec in cast_of(game).values() if isinstance(spec, str | Mapping)]
    models = [_check_policy(spec, replaced) for spec in specs if spec is not None]
    return *models, repr((config.roles, config.pool and config.pool.mode, config.rewards))


def _check_policy(spec: Any, replaced: Path) -> Hashable:
    """Check a policy's settings without building it. Returns its class and its source, as in `hf:SOURCE`."""
    cls, settings = catalogue.parse("policy", expand(spec))
    name, parameters = catalogue.name_of("policy", cls), inspect.signature(cls).parameters
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in settings.keys() - parameters.keys():
            raise unknown(f"{name} setting", key, parameters)
    fields: dict[str, Any] = {
        key: (field.annotation, field)
        for key, field in getattr(cls, "__pydantic_fields__", {}).items()
        if key in settings
    }
    try:
        create_model("Settings", __config__=catalogue.STRICT, **fields)(**{key: settings[key] for key in fields})
    except ValidationError as error:
        raise SparringError(f"Bad {name} setting: {catalogue.explain(error)}") from error
    source = str(settings.get(next(iter(parameters), ""), ""))
    if source and Path(source).expanduser().resolve().is_relative_to(replaced.resolve()):
        raise SparringError(f"It needs {source}, which --force would delete. Choose another --out.")
    return cls, source
