"""Finding bad settings in any variant before the first one is trained."""

import gc
import inspect
from collections.abc import Hashable, Mapping
from typing import Any

from pydantic import ValidationError, create_model

from sparring import catalogue
from sparring.errors import SparringError, unknown
from sparring.games import load_game
from sparring.games.interface import cast_of
from sparring.learn.config import Config
from sparring.learn.grid import blamed, config_of
from sparring.learn.grouping import with_group_size
from sparring.learn.loop import Loop
from sparring.policies.loading import expand
from sparring.runs.comparison import Cell, Grid


def check_variants(grid: Grid, metric: str) -> None:
    """Variants that share a model share one trial of it."""
    trials: dict[Hashable, Cell] = {}
    for cell in grid.variants:
        config = config_of(grid, cell)
        with blamed(cell.name):
            trials.setdefault(_check(config, metric), cell)
    for cell in trials.values():
        with blamed(cell.name):
            Loop(config_of(grid, cell))
        gc.collect()


def _check(config: Config, metric: str) -> Hashable:
    """Build all that is cheap to build. Returns what tells this variant's model from another's."""
    if metric == "score" and not config.evaluate.every:
        raise SparringError("evaluate.every is 0, so there is no score to compare. Raise it, or choose a --metric.")
    games = [load_game(game) for game in [*(config.game or ()), *config.evaluate.held_out]]
    learner = catalogue.build("learner", config.learner)
    with_group_size(config, [] if config.roles else [learner])  # with roles, the trial tells which learners are used
    opponents = config.evaluate.opponents
    for names in [opponents] if isinstance(opponents, list) else opponents.values():
        for opponent in set(names) - {"self"}:
            _check_policy(opponent)
    named = [
        role.policy for role in config.roles.values() if isinstance(role.policy, str) or "kind" in (role.policy or ())
    ]
    specs = [config.policy, *named, *(config.pool.fixed if config.pool else ())]
    specs += [config.warm_start.teacher] if config.warm_start else []
    specs += [spec for game in games for spec in cast_of(game).values() if isinstance(spec, str | Mapping)]
    models = [_check_policy(spec) for spec in specs if spec is not None]
    return *models, repr((config.roles, config.pool and config.pool.mode, config.rewards))


def _check_policy(spec: Any) -> Hashable:
    """Check a policy's settings without building it. Returns its class, its source and its scorer."""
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
    return cls, str(settings.get(next(iter(parameters), ""), "")), str(settings.get("scorer"))
